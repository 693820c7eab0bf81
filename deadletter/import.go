package deadletter

import (
	"context"
	"errors"
	"fmt"
	"io"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

// ImportOptions adjusts [Source.Import].
type ImportOptions struct {
	// DryRun only checks the file and counts.
	DryRun bool
	// OnProgress, if set, is called after each page.
	OnProgress func(Progress)
}

// importPage is messages as they should lie in a DLQ, and the line of each.
type importPage struct {
	messages []amqp091.Delivery
	lines    []int
	bytes    int
}

// Import parks the messages of an export file here, beside any that are here already.
// It reads the file twice: a bad line, or a body that is too large for the broker, is named
// before anything is sent. A missing DLQ is declared.
func (s *Source) Import(ctx context.Context, file io.ReadSeeker, options ImportOptions) (progress Progress, err error) {
	budget := wire.ParkedBudget(link.UsualFrameSize)
	var b *broker
	if s.store == nil {
		if b, err = s.client.connect(); err != nil {
			return progress, err
		}
		budget = wire.ParkedBudget(b.frameSize)
	}
	var largest, largestLine int
	err = eachPage(ctx, file, budget, func(page importPage) error {
		progress.Total += len(page.messages)
		for i, d := range page.messages {
			if len(d.Body) > largest {
				largest, largestLine = len(d.Body), page.lines[i]
			}
		}
		return nil
	})
	if progress.Matched = progress.Total; err != nil || progress.Total == 0 {
		return progress, err
	}
	if s.store == nil {
		if err := b.checkBodySize(ctx, largest); err != nil {
			return progress, fmt.Errorf("line %d: %w", largestLine, err)
		}
	}
	if options.DryRun {
		return progress, nil
	}
	if err := s.prepare(ctx); err != nil {
		return progress, err
	}
	err = eachPage(ctx, file, budget, func(page importPage) error {
		added, err := s.add(ctx, b, page)
		progress.Read, progress.Done = progress.Read+len(page.messages), progress.Done+added
		if options.OnProgress != nil {
			options.OnProgress(progress)
		}
		return err
	})
	return progress, err
}

func eachPage(ctx context.Context, file io.ReadSeeker, budget wire.Budget, use func(importPage) error) error {
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	var page importPage
	err := archive.Read(ctx, file, func(number int, d amqp091.Delivery) error {
		m := Decode(d)
		p, err := m.resting(budget)
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
		page.messages = append(page.messages, archive.Delivery(d.Exchange, d.RoutingKey, p))
		page.lines, page.bytes = append(page.lines, number), page.bytes+len(p.Body)
		if len(page.messages) == maxPage || page.bytes >= pageBytes {
			err = use(page)
			page = importPage{}
		}
		return err
	})
	if err != nil || len(page.messages) == 0 {
		return err
	}
	return use(page)
}

// checkBodySize asks whether the broker takes a body of this size. It does not state its limit,
// but applies it to a publish in a transaction that is then rolled back.
func (b *broker) checkBodySize(ctx context.Context, size int) error {
	trying, cancel := context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	err := b.writes.OnChannel(trying, func(ch *amqp091.Channel) error {
		closes := ch.NotifyClose(make(chan *amqp091.Error, 1))
		if ch.Tx() == nil && ch.Publish("", "", false, false, amqp091.Publishing{Body: make([]byte, size)}) == nil && ch.TxRollback() == nil {
			return nil
		}
		if why := <-closes; why != nil {
			return why
		}
		return nil
	})
	if link.HasCode(err, amqp091.PreconditionFailed) {
		return fmt.Errorf("its body of %d bytes, the file's largest, is past the broker's max_message_size (%w)", size, err)
	}
	return ctx.Err() // any other fault is the import's to report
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
	return topology.DeclareAndAge(conn, topology.Plan{Queues: []topology.Queue{s.dlq}})
}

func (s *Source) add(ctx context.Context, b *broker, page importPage) (added int, err error) {
	if s.store != nil {
		if err := s.store.Add(ctx, s.owner, page.messages); err != nil {
			return 0, fmt.Errorf("lines %d to %d: %w", page.lines[0], page.lines[len(page.lines)-1], err)
		}
		return len(page.messages), nil
	}
	copies := make([]confirm.Message, len(page.messages))
	for i, d := range page.messages {
		copies[i] = confirm.Message{RoutingKey: s.dlq.Name, Publishing: wire.Publishing(d)}
	}
	for i, failure := range b.send(ctx, copies) {
		if failure == nil {
			added++
		} else if err == nil {
			err = fmt.Errorf("line %d: import into %q: %w", page.lines[i], s.dlq.Name, failure)
		}
	}
	return added, err
}
