package deadletter

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

// MarshalJSON writes the message as one line of an export file; docs/operating.md describes it.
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
	return line, err
}

// Export writes the matching messages to w as lossless JSON Lines, and leaves them parked.
// onProgress may be nil.
func (s *Source) Export(ctx context.Context, w io.Writer, filter Filter, onProgress func(Progress)) (Progress, error) {
	out := bufio.NewWriter(w)
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	return s.run(ctx, job{filter: filter, onProgress: onProgress, act: func(matches []Message) ([]int, error) {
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

// ImportOptions adjusts [Source.Import].
type ImportOptions struct {
	// DryRun only checks the file and counts.
	DryRun bool
	// OnProgress, if set, is called after each page.
	OnProgress func(Progress)
}

// Import parks the messages of an export file here, beside any that are here already.
// It reads the file twice: a bad line is named before anything is sent. A missing DLQ is declared.
func (s *Source) Import(ctx context.Context, file io.ReadSeeker, options ImportOptions) (Progress, error) {
	var progress Progress
	err := eachPage(ctx, file, func(page []amqp091.Delivery) error {
		progress.Total += len(page)
		return nil
	})
	if progress.Matched = progress.Total; err != nil || options.DryRun || progress.Total == 0 {
		return progress, err
	}
	if err := s.prepare(ctx); err != nil {
		return progress, err
	}
	err = eachPage(ctx, file, func(page []amqp091.Delivery) error {
		added, err := s.add(ctx, page)
		progress.Read, progress.Done = progress.Read+len(page), progress.Done+added
		if options.OnProgress != nil {
			options.OnProgress(progress)
		}
		return err
	})
	return progress, err
}

// eachPage passes on the messages of a file as they should lie in a DLQ.
func eachPage(ctx context.Context, file io.ReadSeeker, use func([]amqp091.Delivery) error) error {
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	var page []amqp091.Delivery
	size := 0
	err := archive.Read(file, func(number int, d amqp091.Delivery) error {
		m := decode(d)
		p, err := m.resting(wire.ParkedBudget(link.UsualFrameSize))
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
		page, size = append(page, archive.Delivery(d.Exchange, d.RoutingKey, p)), size+len(p.Body)
		if len(page) == maxPage || size >= pageBytes {
			err = use(page)
			page, size = nil, 0
		}
		return errors.Join(err, ctx.Err())
	})
	if err != nil || len(page) == 0 {
		return err
	}
	return use(page)
}

func (s *Source) prepare(ctx context.Context) error {
	if s.store != nil {
		return nil
	}
	err := s.client.exists(ctx, s.dlq.Name)
	if foreign := s.dlq.Arguments == nil; foreign || !errors.Is(err, topology.ErrMissing) {
		return err
	}
	conn, err := s.client.conn(ctx)
	if err != nil {
		return err
	}
	plan := topology.Plan{Queues: []topology.Queue{s.dlq}}
	if err := topology.Declare(conn, plan); err != nil {
		return err
	}
	time.Sleep(quorum.SafeAge)
	return topology.Exists(conn, plan)
}

func (s *Source) add(ctx context.Context, page []amqp091.Delivery) (added int, err error) {
	if s.store != nil {
		if err := s.store.Add(ctx, s.owner, page); err != nil {
			return 0, err
		}
		return len(page), nil
	}
	b, err := s.client.connect()
	if err != nil {
		return 0, err
	}
	copies := make([]confirm.Message, len(page))
	for i := range page {
		copies[i] = confirm.Message{RoutingKey: s.dlq.Name, Publishing: wire.Publishing(page[i])}
		if err := wire.Check(copies[i].Publishing, wire.ParkedBudget(b.frameSize)); err != nil {
			return 0, err
		}
	}
	for _, failure := range b.send(ctx, copies) {
		if failure != nil {
			err = fmt.Errorf("import into %q: %w", s.dlq.Name, failure)
		} else {
			added++
		}
	}
	return added, err
}
