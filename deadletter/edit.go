package deadletter

import (
	"context"
	"fmt"
	"maps"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/payload"
	"github.com/millpond-go/millpond/internal/wire"
)

// Edit is a correction to one message.
type Edit struct {
	// Body replaces the body, byte for byte. Nil keeps it.
	Body []byte
	// SetHeaders are added, or replace those of the same name.
	SetHeaders amqp091.Table
	// RemoveHeaders names headers to leave out. The message must have each.
	RemoveHeaders []string
}

// EditOf is the ID of the dead letter that m was sent in place of, or empty if m was never edited.
func (m Message) EditOf() string {
	id, _, _ := strings.Cut(wire.Text(m.Headers[header.Edited]), ".")
	return id
}

// ReplayEdited sends a corrected copy of original, which came from this source, and removes the
// original once that is confirmed. To keep the original, save it first: it marshals to a line that
// [Source.Import] reads. The copy keeps its IDs and is marked as edited; see [Message.EditOf].
// Dedup takes it for a new message under every key.
func (s *Source) ReplayEdited(ctx context.Context, original Message, edit Edit, options ReplayOptions) (Progress, error) {
	corrected, err := edit.apply(original)
	if err != nil {
		return Progress{}, fmt.Errorf("cannot edit message %s: %w", original.ID, err)
	}
	options.corrected = &corrected
	return s.Replay(ctx, Filter{IDs: []string{original.ID}, Limit: 1}, options)
}

func (e Edit) apply(m Message) (amqp091.Publishing, error) {
	p := m.Publishing
	p.Headers = amqp091.Table{}
	maps.Copy(p.Headers, m.Headers)
	for _, name := range e.RemoveHeaders {
		if _, ok := m.Headers[name]; !ok {
			return p, fmt.Errorf("it has no header %q to remove", name)
		}
		delete(p.Headers, name)
	}
	for name, value := range e.SetHeaders {
		if header.IsBookkeeping(name) || wire.IsBrokers(name) || name == header.Edited || name == "CC" || name == "BCC" {
			return p, fmt.Errorf("header %q is reserved for Millpond or the broker", name)
		}
		p.Headers[name] = value
	}
	if e.Body != nil {
		if was := compression(p.Body, p.ContentEncoding); was != "" && compression(e.Body, p.ContentEncoding) != was {
			return p, fmt.Errorf("its body is compressed with %s and the new one is not; compress that too", was)
		}
		p.Body = e.Body
	}
	// The same edit has the same mark, so dedup catches one that is sent again after a crash.
	p.Headers[header.Edited] = m.ID + "." + archive.Fingerprint(p)
	return p, wire.Check(p, wire.ParkedBudget(link.UsualFrameSize))
}

func compression(body []byte, contentEncoding string) string {
	return payload.Decompress(body, contentEncoding, payload.MaxSearched).Compression
}
