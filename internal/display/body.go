package display

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"strings"
	"unicode"
	"unicode/utf8"
)

// MaxText is the most that is shown of a body that is text.
const MaxText = 64 << 10

const (
	maxHex      = 2 << 10
	maxIndented = 32 // levels; indenting grows with the square of the depth
)

// Body is the start of a payload, made readable.
type Body struct {
	Format string // "JSON", "text" or "binary"
	Text   string
	Cut    bool
}

// FormatBody indents JSON and dumps binary in hexadecimal. Its result is small whatever the payload.
func FormatBody(payload []byte) Body {
	if !utf8.Valid(payload) || bytes.ContainsFunc(payload, isBinary) {
		return Body{"binary", hex.Dump(payload[:min(len(payload), maxHex)]), len(payload) > maxHex}
	}
	format := "text"
	var indented bytes.Buffer
	if len(payload) <= 32*MaxText && isShallowJSON(payload) && json.Indent(&indented, payload, "", "  ") == nil {
		format, payload = "JSON", indented.Bytes()
	}
	return Body{format, strings.ToValidUTF8(string(payload[:min(len(payload), MaxText)]), ""), len(payload) > MaxText}
}

func isBinary(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }

func isShallowJSON(payload []byte) bool {
	decoder := json.NewDecoder(bytes.NewReader(payload))
	decoder.UseNumber()
	for depth := 0; depth <= maxIndented; {
		token, err := decoder.Token()
		if err != nil {
			return errors.Is(err, io.EOF)
		}
		switch token {
		case json.Delim('{'), json.Delim('['):
			depth++
		case json.Delim('}'), json.Delim(']'):
			depth--
		}
	}
	return false
}
