package deadletter

import (
	"context"
	"errors"
	"fmt"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

func depthOf(conn *amqp091.Connection, queue string) (depth int, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), recountTimeout)
	defer cancel()
	err = link.OnChannel(conn, func(ch *amqp091.Channel) error {
		q, err := countPromptly(ctx, ch, queue)
		depth = q.Messages
		return err
	})
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("it %w", ErrStalled)
	}
	return depth, err
}
