package link

import (
	"context"
	"errors"
	"io"
	"net"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Await runs call and stops waiting for it when ctx ends. The client library's calls take no
// context; one left behind ends with its connection.
func Await[T any](ctx context.Context, call func() (T, error)) (T, error) {
	var value T
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = call()
	}()
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		var zero T
		return zero, ctx.Err()
	}
}

// Do is [Await] for a call with no result.
func Do(ctx context.Context, call func() error) error {
	_, err := Await(ctx, func() (struct{}, error) { return struct{}{}, call() })
	return err
}

// OnChannel runs use on a channel of its own, since the broker answers a refusal by closing the channel.
func OnChannel(conn *amqp091.Connection, use func(*amqp091.Channel) error) error {
	ch, err := conn.Channel()
	if err != nil {
		return err
	}
	defer func() { _ = ch.Close() }()
	return use(ch)
}

// OnChannel waits for a connection and runs use on a channel of its own, until ctx ends.
func (l *Link) OnChannel(ctx context.Context, use func(*amqp091.Channel) error) error {
	conn, err := l.Conn(ctx)
	if err != nil {
		return err
	}
	return Do(ctx, func() error { return OnChannel(conn, use) })
}

// HasCode reports whether err is the broker's refusal with this reply code.
func HasCode(err error, code int) bool {
	refusal, ok := errors.AsType[*amqp091.Error](err)
	return ok && refusal.Code == code
}

// IsUnreachable reports whether a connection failed for want of a running broker, and was not refused by one.
func IsUnreachable(err error) bool {
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		return failure.Op != "remote error" // which is a TLS alert
	}
	return errors.Is(err, io.EOF) || errors.Is(err, context.DeadlineExceeded) ||
		HasCode(err, amqp091.FrameError) || HasCode(err, amqp091.ChannelError) || HasCode(err, amqp091.ConnectionForced) || HasCode(err, amqp091.InternalError)
}

// Consume starts a consumer that has at most prefetch deliveries unacked.
func Consume(ch *amqp091.Channel, queue, tag string, prefetch int) (<-chan amqp091.Delivery, error) {
	if err := ch.Qos(prefetch, 0, false); err != nil {
		return nil, err
	}
	return ch.Consume(queue, tag, false, false, false, false, nil)
}
