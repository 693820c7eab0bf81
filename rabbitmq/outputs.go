package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

const (
	// A refused output is sent again for this long, which is well inside the broker's consumer timeout.
	resendFor      = 5 * time.Minute
	minResendPause = 100 * time.Millisecond
	maxResendPause = 5 * time.Second
)

// keepOutput sends or parks a returned output that has failed, so that its handler need not run again.
func (p *Publisher) keepOutput(d *scheduler.Delivery, f *failedPublish) error {
	ctx := d.OutputCtx()
	for pause := minResendPause; f.err != nil; pause = f.nextPause(pause) {
		if isFinal(f.err) || time.Since(f.began)+pause >= resendFor {
			if err := p.park(ctx, f); err == nil {
				return nil
			} else if isFinal(err) {
				return fmt.Errorf("%w; nor could it be parked: %w", f.err, err)
			}
			pause = maxResendPause
		}
		d.Subscription.Log().Warn("cannot publish an output; sending it again", "topic", f.topic, "error", f.err)
		if scheduler.Sleep(ctx, pause) != nil {
			break
		}
		f.err = p.send(ctx, f.outgoing)[0]
	}
	return f.err
}

// nextPause grows fast after an exchange's nack, since its other queues get every resend.
func (f *failedPublish) nextPause(last time.Duration) time.Duration {
	if f.to.Exchange != "" && errors.Is(f.err, ErrRefused) {
		return min(4*last, resendFor)
	}
	return min(2*last, maxResendPause)
}

// isFinal tells an error that sending again cannot mend from a nack or a missing answer.
func isFinal(err error) bool {
	refusal, refused := errors.AsType[*amqp091.Error](err)
	return refused && refusal.Server && refusal.Recover || errors.Is(err, ErrUnroutable) || errors.Is(err, ErrClosed) ||
		errors.Is(err, scheduler.ErrTooLarge) || errors.Is(err, topology.ErrDrift) || errors.Is(err, topology.ErrMissing)
}

// failedPublish is one message of a call to Publish.
type failedPublish struct {
	topic    string
	to       topology.Destination
	msg      *message.Message
	outgoing outgoing
	err      error
	began    time.Time // of the call, whose messages share one deadline
}

// park keeps a message in the DLQ of the handler that published it, from where a replay sends
// it to its destination. That takes one broker, so any other message goes to the catch-all.
func (p *Publisher) park(ctx context.Context, f *failedPublish) error {
	c := p.client
	dlq, queue := c.config.Scheme.CatchAll(), ""
	sub := &scheduler.Subscription{Queue: dlq.Name, OnOutcome: c.config.OnOutcome}
	if d := scheduler.From(f.msg.Context()); d != nil {
		if from := copierOf(d); from != nil && from.queue.client == c {
			dlq, queue, sub = c.config.Scheme.DLQ(from.queue.name), from.queue.name, d.Subscription
		}
	}
	return sub.ParkOutput(f.topic, f.msg, f.err, func(record delivery.Record) error {
		_, publishing, err := p.marshal(f.msg)
		if err != nil {
			return err
		}
		record.Queue = queue
		publishing = wire.Detach(publishing, f.to.Exchange, f.to.RoutingKey)
		publishing.Headers[wire.HeaderOutput] = "true"
		for name, value := range record.Headers() {
			publishing.Headers[name] = value
		}
		if err := wire.Check(publishing, wire.ParkedBudget(c.frameSize)); err != nil {
			return err
		}
		return p.send(ctx, c.toQueue(dlq, publishing))[0]
	})
}
