// Package logcount keeps a log short during an outage. It writes the first line of each kind
// at once, and counts the rest.
package logcount

import (
	"context"
	"log/slog"
	"slices"
	"strings"

	"github.com/millpond-go/millpond/internal/cause"
)

// Handler is a [slog.Handler] that counts repeats. Every ten seconds, and at Close, it writes
// the last line of each kind that has come again, with "repeats" set to how many there were.
//
// Lines are of one kind if they have the same level, text, "handler" and "queue", and the same
// cause: their other strings and errors, with IDs and numbers left out. The "message" attribute
// names one message, and like any number or duration makes no difference.
type Handler struct {
	next    slog.Handler
	attrs   []slog.Attr
	counter *counter
}

// New returns a handler that writes to next. It has a timer only while lines keep coming.
func New(next slog.Handler) *Handler {
	return &Handler{next: next, counter: &counter{sources: map[source]map[string]*count{}}}
}

// Close writes the outstanding counts and stops the timer. Later lines are all written at once.
func (h *Handler) Close() { h.counter.close() }

// Enabled implements [slog.Handler].
func (h *Handler) Enabled(ctx context.Context, level slog.Level) bool {
	return h.next.Enabled(ctx, level)
}

// WithAttrs implements [slog.Handler].
func (h *Handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	all := slices.Concat(h.attrs, attrs)
	return &Handler{h.next.WithAttrs(attrs), all, h.counter}
}

// WithGroup implements [slog.Handler].
func (h *Handler) WithGroup(name string) slog.Handler {
	return &Handler{h.next.WithGroup(name), h.attrs, h.counter}
}

// Handle implements [slog.Handler].
func (h *Handler) Handle(ctx context.Context, record slog.Record) error {
	from := source{level: record.Level, text: record.Message}
	var causes strings.Builder
	read := func(attr slog.Attr) bool {
		switch kind := attr.Value.Kind(); {
		case attr.Key == "handler":
			from.handler = attr.Value.String()
		case attr.Key == "queue":
			from.queue = attr.Value.String()
		case attr.Key != "message" && (kind == slog.KindString || kind == slog.KindAny):
			causes.WriteString(cause.Of(attr.Value.String()))
			causes.WriteByte(0)
		}
		return true
	}
	for _, attr := range h.attrs {
		read(attr)
	}
	record.Attrs(read)
	if h.counter.isRepeat(from, causes.String(), h.next, record) {
		return nil
	}
	return h.next.Handle(ctx, record)
}
