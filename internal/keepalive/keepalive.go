// Package keepalive keeps a broker policy's "expires" from deleting Millpond's idle queues.
//
// Neither publishing nor declaring counts as use of a quorum queue, and a message that is read
// and returned comes nearer to a delivery limit. But a consumer counts, even one that has no
// credit and so is sent nothing. RabbitMQ 3 makes one for an argument of basic.consume, and
// later versions only over AMQP 1.0, which they serve on the same port.
package keepalive

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

// Interval is how often to renew each queue.
const Interval = 30 * time.Second

const renewTimeout = 10 * time.Second

var (
	// ErrMissing is the error for a queue that does not exist.
	ErrMissing = errors.New("there is no such queue")
	// ErrForbidden is the error for a queue that the login may not read.
	ErrForbidden = errors.New("the login has no read access to the queue")
	// ErrNoConnection is an error that the next queue would meet too.
	ErrNoConnection = errors.New("cannot connect")
)

// Renewer renews queues on a connection of its own, since the broker closes one that
// consumes from a queue with no leader. It is not safe for concurrent use.
type Renewer struct {
	config  link.Config
	amqp091 *link.Link
	amqp10  *amqp10Conn // nil until it is needed, and after an error
}

// New returns a renewer that connects when it first has something to do.
func New(config link.Config) *Renewer {
	config.Logger = slog.New(slog.DiscardHandler)
	return &Renewer{config: config}
}

// Close ends the connection. The next Renew makes another.
func (r *Renewer) Close() {
	if r.amqp091 != nil {
		r.amqp091.Close()
	}
	if r.amqp10 != nil {
		r.amqp10.close()
	}
	r.amqp091, r.amqp10 = nil, nil
}

// Renew restarts a queue's time to expiry, on a broker of this major version. It touches no message.
func (r *Renewer) Renew(ctx context.Context, major int, queue string) error {
	ctx, cancel := context.WithTimeout(ctx, renewTimeout)
	defer cancel()
	if major == 3 {
		return r.consume(ctx, queue)
	}
	if r.amqp10 == nil || r.amqp10.isClosed() {
		r.Close()
		conn, err := dialAMQP10(ctx, r.config)
		if err != nil {
			return fmt.Errorf("%w with AMQP 1.0: %w", ErrNoConnection, err)
		}
		r.amqp10 = conn
	}
	err := r.amqp10.attachAndDetach(ctx, queue)
	if err != nil { // what else a refusal ends differs between versions
		r.Close()
	}
	return err
}

func (r *Renewer) consume(ctx context.Context, queue string) error {
	if r.amqp091 == nil {
		r.Close()
		r.amqp091 = link.New(r.config, "keep-alive")
	}
	conn, err := r.amqp091.Conn(ctx)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrNoConnection, err)
	}
	if major, _ := r.amqp091.Version(); major != 3 { // it would ignore x-credit, and deliver
		r.Close()
		return fmt.Errorf("%w to RabbitMQ 3: this node has been upgraded", ErrNoConnection)
	}
	err = link.Do(ctx, func() error {
		return link.OnChannel(conn, func(ch *amqp091.Channel) error {
			const tag = "millpond-keep-alive"
			noCredit := amqp091.Table{"x-credit": amqp091.Table{"credit": int64(0), "drain": false}}
			if _, err := ch.Consume(queue, tag, false, false, false, false, noCredit); err != nil {
				return err
			}
			return ch.Cancel(tag, false)
		})
	})
	switch {
	case link.HasCode(err, amqp091.NotFound):
		return ErrMissing
	case link.HasCode(err, amqp091.AccessRefused):
		return ErrForbidden
	case err != nil:
		r.amqp091.Drop(conn, err)
	}
	return err
}
