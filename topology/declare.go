package topology

import (
	"context"
	"errors"
	"fmt"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
)

// Declare creates what is missing of plan. It never deletes or changes anything: a queue
// with other arguments gives a [DriftError]. If the login may not declare, it is enough
// that everything exists.
func Declare(conn *amqp091.Connection, plan Plan) error {
	err := link.OnChannel(conn, plan.declare)
	if link.HasCode(err, amqp091.AccessRefused) {
		if missing := Exists(conn, plan); missing != nil {
			return fmt.Errorf("%w, and this login may not declare it (%w); `millpond topology export` writes the definitions for someone who may", missing, err)
		}
		return nil
	}
	return err
}

// DeclareAndAge is [Declare] for queues that are made ahead of time. It waits until they would
// survive a broker crash and records that in the broker, so that no process has to wait for them.
func DeclareAndAge(conn *amqp091.Connection, plan Plan) error {
	if err := Declare(conn, plan); err != nil {
		return err
	}
	var names []string
	for _, queue := range plan.Queues {
		if queue.Arguments["x-queue-type"] == "quorum" {
			names = append(names, queue.Name)
		}
	}
	_, err := quorum.Age(context.Background(), conn, quorum.Unmarked(conn, names...)...)
	return err
}

// Exists reports each exchange and queue of plan that is missing, as an error that matches [ErrMissing].
func Exists(conn *amqp091.Connection, plan Plan) error {
	// One channel serves while all is well. The broker closes it at the first fault.
	err := link.OnChannel(conn, plan.find)
	if !errors.Is(err, ErrMissing) || len(plan.Exchanges)+len(plan.Queues) == 1 {
		return err
	}
	return plan.each(func(part Plan) error { return link.OnChannel(conn, part.find) })
}

// Verify reports everything in plan that is missing or has other arguments, and creates
// nothing. AMQP shows no bindings, and no arguments to a login that may not declare.
func Verify(conn *amqp091.Connection, plan Plan) error {
	return plan.each(func(part Plan) error {
		return link.OnChannel(conn, func(ch *amqp091.Channel) error {
			if err := part.find(ch); err != nil {
				return err
			}
			if err := part.create(ch); !link.HasCode(err, amqp091.AccessRefused) {
				return err
			}
			return nil
		})
	})
}

func (p Plan) each(check func(part Plan) error) error {
	var errs []error
	for _, exchange := range p.Exchanges {
		errs = append(errs, check(Plan{Exchanges: []Exchange{exchange}}))
	}
	for _, queue := range p.Queues {
		errs = append(errs, check(Plan{Queues: []Queue{queue}}))
	}
	return errors.Join(errs...)
}

func (p Plan) find(ch *amqp091.Channel) error {
	explain := func(kind, name string, err error) error {
		if link.HasCode(err, amqp091.NotFound) {
			return fmt.Errorf("%s %q %w", kind, name, ErrMissing)
		}
		return fmt.Errorf("look up %s %q: %w", kind, name, err)
	}
	for _, e := range p.Exchanges {
		if err := ch.ExchangeDeclarePassive(e.Name, e.Kind, true, false, false, false, nil); err != nil {
			return explain("exchange", e.Name, err)
		}
	}
	for _, q := range p.Queues {
		if _, err := ch.QueueDeclarePassive(q.Name, true, false, false, false, nil); err != nil {
			return explain("queue", q.Name, err)
		}
	}
	return nil
}

func (p Plan) create(ch *amqp091.Channel) error {
	for _, e := range p.Exchanges {
		if err := ch.ExchangeDeclare(e.Name, e.Kind, true, false, false, false, e.Arguments); err != nil {
			return fmt.Errorf("declare exchange %q: %w", e.Name, err)
		}
	}
	for _, q := range p.Queues {
		if _, err := ch.QueueDeclare(q.Name, true, false, false, false, q.Arguments); err != nil {
			return Explain(q, fmt.Errorf("declare queue %q: %w", q.Name, err))
		}
	}
	return nil
}

func (p Plan) declare(ch *amqp091.Channel) error {
	if err := p.create(ch); err != nil {
		return err
	}
	for _, e := range p.Exchanges {
		for _, b := range e.Bindings {
			if err := ch.ExchangeBind(e.Name, "", b.Source, false, b.Arguments); err != nil {
				return fmt.Errorf("bind exchange %q to %q: %w", e.Name, b.Source, err)
			}
		}
	}
	for _, q := range p.Queues {
		for _, b := range q.Bindings {
			if err := ch.QueueBind(q.Name, "", b.Source, false, b.Arguments); err != nil {
				return fmt.Errorf("bind queue %q to %q: %w", q.Name, b.Source, err)
			}
		}
	}
	return nil
}
