package console

import (
	"fmt"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/language"
	textmessage "golang.org/x/text/message"

	"github.com/millpond-go/millpond/internal/span"
)

func number(n int) string { return textmessage.NewPrinter(language.English).Sprint(n) }

func count(n int, unknown bool) string {
	if unknown {
		return "?"
	}
	return number(n)
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

func size(bytes int) string {
	switch {
	case bytes < 1<<10:
		return fmt.Sprintf("%d B", bytes)
	case bytes < 1<<20:
		return fmt.Sprintf("%.1f KiB", float64(bytes)/(1<<10))
	}
	return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
}

// ago also writes a time that is to come.
func ago(t time.Time) string {
	age, form := time.Since(t), "%d%s ago"
	if age < 0 {
		age, form = -age, "in %d%s"
	}
	switch {
	case t.IsZero():
		return "unknown"
	case age < 5*time.Second:
		return "just now"
	case age < time.Minute:
		return fmt.Sprintf(form, age/time.Second, "s")
	case age < time.Hour:
		return fmt.Sprintf(form, age/time.Minute, "m")
	case age < 2*span.Day:
		return fmt.Sprintf(form, age/time.Hour, "h")
	}
	return fmt.Sprintf(form, age/span.Day, "d")
}

func stamp(t time.Time) string {
	if t.IsZero() {
		return "at an unknown time"
	}
	return t.UTC().Format("2006-01-02 15:04:05 UTC")
}

// clip keeps a row small whatever a message holds.
func clip(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return fmt.Sprintf("%.300s", line)
}

// exact writes a time for a form to send back.
func exact(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

// printable writes bytes that are not text in hexadecimal.
func printable(value string) string {
	if utf8.ValidString(value) && !strings.ContainsFunc(value, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }) {
		return value
	}
	return fmt.Sprintf("%#x", value)
}
