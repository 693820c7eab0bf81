package deadletter

import (
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/topology"
)

func inspect(ch *amqp091.Channel, name string) (amqp091.Queue, error) {
	q, err := ch.QueueDeclarePassive(name, true, false, false, false, nil)
	return q, explainLookup(name, err)
}

// countQueue is [inspect] for a caller that relies on an empty answer.
func countQueue(ch *amqp091.Channel, name string, within time.Duration) (amqp091.Queue, error) {
	q, err := quorum.Count(ch, name, within)
	return q, explainLookup(name, err)
}

func explainLookup(name string, err error) error {
	switch {
	case link.HasCode(err, amqp091.NotFound):
		return fmt.Errorf("queue %q %w", name, topology.ErrMissing)
	case err != nil:
		return fmt.Errorf("look up queue %q: %w", name, err)
	}
	return nil
}

func depthOf(conn *amqp091.Connection, queue string) (depth int, err error) {
	err = link.OnChannel(conn, func(ch *amqp091.Channel) error {
		q, err := countQueue(ch, queue, recountTimeout)
		depth = q.Messages
		return err
	})
	return depth, err
}
