package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/link"
)

// safe spells out whatever a terminal would act on or hide.
func safe(text string) string { return escape(text, "") }

// safeLines is safe for text that may have lines and tabs.
func safeLines(text string) string { return escape(text, "\n\t") }

func escape(text, keep string) string {
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if (strconv.IsGraphic(r) && (r != utf8.RuneError || size > 1)) || strings.ContainsRune(keep, r) {
			out.WriteString(text[:size])
		} else {
			quoted := strconv.Quote(text[:size])
			out.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return out.String()
}

// safeJSON escapes the control codes that JSON allows as they are. Each write must hold whole lines.
type safeJSON struct{ io.Writer }

func (w safeJSON) Write(p []byte) (int, error) {
	out := make([]byte, 0, len(p))
	for _, r := range string(p) {
		if r == '\n' || strconv.IsGraphic(r) {
			out = utf8.AppendRune(out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	if _, err := w.Writer.Write(out); err != nil {
		return 0, err
	}
	return len(p), nil
}

var login = regexp.MustCompile(`://\S*@`)

// hideLogins covers a URL typed in the wrong place, which the error would quote.
func hideLogins(text string) string { return login.ReplaceAllString(text, "://…@") }

// cell is the first line of text, safe, in at most width characters.
func cell(text string, width int) string {
	line, _, _ := strings.Cut(text, "\n")
	runes := []rune(safe(line[:min(len(line), 4*width+4)]))
	switch {
	case len(runes) == 0:
		return "-"
	case len(runes) > width:
		return string(runes[:width-1]) + "…"
	}
	return string(runes)
}

func when(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.Local().Format(time.DateTime)
}

func messages(n int) string {
	if n == 1 {
		return "1 message"
	}
	return strconv.Itoa(n) + " messages"
}

func newTable(w io.Writer) *tabwriter.Writer { return tabwriter.NewWriter(w, 0, 0, 2, ' ', 0) }

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// room is what is left of a line for its last column.
func (a *app) room(used int) int {
	if file, ok := a.stdout.(*os.File); ok {
		if width, _, err := term.GetSize(int(file.Fd())); err == nil {
			return max(width-used, 40)
		}
	}
	return 300
}

// progress draws a bar on a terminal, until end.
func (a *app) progress(label string) (update func(deadletter.Progress), end func()) {
	if !isTerminal(a.stderr) {
		return nil, func() {}
	}
	var bar *progressbar.ProgressBar
	began := time.Now()
	update = func(p deadletter.Progress) {
		if bar == nil && time.Since(began) > 300*time.Millisecond {
			bar = progressbar.NewOptions(p.Total, progressbar.OptionSetWriter(a.stderr), progressbar.OptionSetDescription(label),
				progressbar.OptionShowCount(), progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionSetWidth(25), progressbar.OptionClearOnFinish())
		}
		if bar != nil {
			_ = bar.Set(p.Read)
		}
	}
	return update, func() {
		if bar != nil {
			_ = bar.Clear()
		}
	}
}

func (a *app) confirm(ctx context.Context, question string) error {
	if !a.interactive {
		return usagef("%s There is no terminal to ask on; add --yes", question)
	}
	fmt.Fprintf(a.stderr, "%s [y/N] ", question)
	answer, err := link.Await(ctx, func() (string, error) { return bufio.NewReader(a.stdin).ReadString('\n') })
	if err != nil {
		fmt.Fprintln(a.stderr)
	}
	if answer = strings.ToLower(strings.TrimSpace(answer)); answer == "y" || answer == "yes" {
		return nil
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return errors.New("declined; nothing was changed")
}
