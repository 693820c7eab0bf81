package deadletter

import (
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

func depthOf(conn *amqp091.Connection, queue string) (depth int, err error) {
	err = link.OnChannel(conn, func(ch *amqp091.Channel) error {
		q, err := countQueue(ch, queue, recountTimeout)
		depth = q.Messages
		return err
	})
	return depth, err
}
