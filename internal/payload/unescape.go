package payload

import (
	"strconv"
	"strings"
	"unicode/utf16"
)

// Unescape undoes the JSON escapes of printable text, such as \u00fc and \/, and leaves all else.
// The text need not be valid JSON, since that may be why its message failed.
func Unescape(text string) string {
	var out strings.Builder
	out.Grow(len(text))
	for {
		before, after, found := strings.Cut(text, `\`)
		if out.WriteString(before); !found {
			return out.String()
		}
		text = text[len(before):]
		var units []uint16
		for len(text) >= 6 && strings.HasPrefix(text, `\u`) {
			unit, err := strconv.ParseUint(text[2:6], 16, 16)
			if err != nil {
				break
			}
			units, text = append(units, uint16(unit)), text[6:]
		}
		switch {
		case len(units) > 0:
			out.WriteString(string(utf16.Decode(units)))
		case after != "" && strings.Contains(`"/\`, after[:1]):
			out.WriteByte(after[0])
			text = after[1:]
		default:
			out.WriteByte('\\')
			text = after
		}
	}
}
