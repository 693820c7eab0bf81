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

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/payload"
)

// MaxText is the most that is shown of a body that is text.
const MaxText = 64 << 10

const (
	maxHex          = 2 << 10
	maxIndentedSize = 32 * MaxText
	maxIndented     = 32 // levels; indenting grows with the square of the depth
)

// Body is the start of a payload, made readable.
type Body struct {
	Format string // "JSON", "text" or "binary"
	Text   string
	Cut    bool
	// Compression is "gzip" or "deflate" if Text is of what the payload expands to.
	Compression string
}

// BodyOf is [FormatBody] for a message, whose content encoding also tells of raw deflate.
func BodyOf(m deadletter.Message) Body { return formatEncoded(m.Body, m.ContentEncoding) }

// FormatBody expands compressed text, indents JSON and dumps binary in hexadecimal. Its result
// is small whatever the payload.
func FormatBody(body []byte) Body { return formatEncoded(body, "") }

func formatEncoded(body []byte, contentEncoding string) Body {
	plain := payload.Decompress(body, contentEncoding, maxIndentedSize)
	text := plain.Bytes
	for trimmed := 1; plain.Cut && trimmed < utf8.UTFMax && !utf8.Valid(text); trimmed++ {
		text = text[:len(text)-1] // the cut fell within a character
	}
	if !utf8.Valid(text) || bytes.ContainsFunc(text, isBinary) {
		return Body{Format: "binary", Text: hex.Dump(body[:min(len(body), maxHex)]), Cut: len(body) > maxHex}
	}
	format := "text"
	var indented bytes.Buffer
	if len(text) <= maxIndentedSize && isShallowJSON(text) && json.Indent(&indented, text, "", "  ") == nil {
		format, text = "JSON", indented.Bytes()
	}
	return Body{format, strings.ToValidUTF8(string(text[:min(len(text), MaxText)]), ""), len(text) > MaxText || plain.Cut, plain.Compression}
}

func isBinary(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }

func isShallowJSON(text []byte) bool {
	decoder := json.NewDecoder(bytes.NewReader(text))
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
