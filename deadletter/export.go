package deadletter

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"

	"github.com/millpond-go/millpond/internal/archive"
)

// MarshalJSON writes the message as one line of an export file; docs/formats.md describes it.
func (m Message) MarshalJSON() ([]byte, error) {
	line, err := m.line()
	if err != nil {
		return nil, err
	}
	return json.Marshal(line)
}

func (m *Message) line() (archive.Line, error) {
	line, err := archive.NewLine(m.stored)
	line.Summary = archive.Summary{
		ID: m.ID, UUID: m.UUID, Queue: m.Queue, Handler: m.Handler, Reason: m.Reason,
		Cause: m.CauseKey(), Retries: m.Retries, Parked: m.Parked.UTC(),
	}
	if m.Output {
		line.MarkOutput(m.Exchange, m.RoutingKey)
	}
	return line, err
}

// Export writes the matching messages to w as lossless JSON Lines, and leaves them parked.
// onProgress may be nil.
func (s *Source) Export(ctx context.Context, w io.Writer, filter Filter, onProgress func(Progress)) (Progress, error) {
	out := bufio.NewWriter(w)
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	return s.run(ctx, task{filter: filter, onProgress: onProgress, act: func(matches []Message) ([]int, error) {
		for i := range matches {
			line, err := matches[i].line()
			if err == nil {
				err = encoder.Encode(line)
			}
			if err != nil {
				return nil, fmt.Errorf("export message %s: %w", matches[i].ID, err)
			}
		}
		if err := out.Flush(); err != nil {
			return nil, err
		}
		return indexes(matches), nil
	}})
}
