package letter

import (
	"strings"
	"unicode"
)

const maxCause = 300

// Cause is the first line of a reason with each ID and number replaced by "#".
func Cause(reason string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(reason), "\n")
	var cause strings.Builder
	for line != "" && cause.Len() < maxCause {
		end := strings.IndexFunc(line, func(r rune) bool {
			return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("-_.@+", r)
		})
		if end < 0 {
			end = len(line)
		}
		word := line[:max(end, 1)]
		line = line[len(word):]
		if strings.ContainsAny(word, "0123456789@") && len(word) > 1 || unicode.IsDigit(rune(word[0])) {
			word = "#"
		}
		cause.WriteString(word[:min(len(word), maxCause)])
	}
	return strings.ToValidUTF8(strings.TrimSpace(cause.String()), "\uFFFD")
}

// CauseKey names a handler and the [Cause] of its reason.
func CauseKey(handler, reason string) string { return shortKey(handler + "\x00" + Cause(reason))[:12] }
