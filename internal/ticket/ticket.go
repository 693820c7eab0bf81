// Package ticket numbers the messages of a blocked key, so that they can wait in the broker and
// still run in order. Its tickets, books and commands are stored formats; see docs/formats.md.
package ticket

import (
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/header"
)

// Ticket is a message's place among those of its key. Its zero value is no ticket.
type Ticket struct {
	// Series tells it from a ticket with the same number that the store has since forgotten.
	Series string
	Number uint64
}

// Parse reads junk as no ticket, since anyone can write a header.
func Parse(text string) Ticket {
	series, number, ok := strings.Cut(text, ".")
	if !ok {
		return Ticket{}
	}
	n, err := strconv.ParseUint(number, 10, 62)
	if err != nil || n == 0 || series == "" {
		return Ticket{}
	}
	return Ticket{series, n}
}

func (t Ticket) String() string {
	if t.Number == 0 {
		return ""
	}
	return t.Series + "." + strconv.FormatUint(t.Number, 10)
}

const maxKey = 200

// Key returns a key as it is kept in headers and stores: unchanged, unless it is long or is
// not plain text. The result is its own Key.
func Key(text string) string {
	if len(text) <= maxKey && utf8.ValidString(text) && !strings.ContainsFunc(text, unicode.IsControl) {
		return text
	}
	start := strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return utf8.RuneError
		}
		return r
	}, header.Clip(text, maxKey))
	return header.Clip(start, maxKey/2) + "~" + digest.Of(nil, text)
}
