package console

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

// A page shows the start of a large body, and links to the whole.
const (
	maxTextShown = 64 << 10
	maxHexShown  = 2 << 10
	maxIndented  = 32 // levels; indenting grows with the square of the depth
)

// body is a payload made readable.
type body struct {
	Format string // "JSON", "text" or "binary"
	Text   string
	Cut    bool
}

func formatBody(payload []byte) body {
	if !utf8.Valid(payload) || bytes.ContainsFunc(payload, isBinary) {
		return body{"binary", hex.Dump(payload[:min(len(payload), maxHexShown)]), len(payload) > maxHexShown}
	}
	format := "text"
	var indented bytes.Buffer
	if len(payload) <= 32*maxTextShown && isShallowJSON(payload) && json.Indent(&indented, payload, "", "  ") == nil {
		format, payload = "JSON", indented.Bytes()
	}
	return body{format, strings.ToValidUTF8(string(payload[:min(len(payload), maxTextShown)]), ""), len(payload) > maxTextShown}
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
