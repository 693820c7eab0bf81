package quorum

import (
	"errors"
	"fmt"
	"slices"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

const (
	// The broker gives a quorum queue this long to count, and then answers that it has no messages and no consumers.
	countTimeout = 250 * time.Millisecond
	slowCount    = countTimeout * 4 / 5
)

// ErrStalled means that a queue has not answered in time.
var ErrStalled = errors.New("is not answering, so what it holds is unknown")

// Count is a passive declare that asks again after an empty answer which may be the broker's giving up.
// It fails with [ErrStalled] once the queue has had about this much time, not counting any that this process lost.
// It may change the channel's prefetch.
func Count(ch *amqp091.Channel, queue string, within time.Duration) (amqp091.Queue, error) {
	var roundTrip time.Duration
	for range within / countTimeout {
		began := time.Now()
		q, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		if err != nil || q.Messages > 0 || q.Consumers > 0 || time.Since(began) < roundTrip+slowCount {
			return q, err
		}
		if roundTrip, err = quickestRoundTrip(ch); err != nil {
			return q, err
		}
	}
	return amqp091.Queue{}, fmt.Errorf("it %w", ErrStalled)
}

// quickestRoundTrip times a call that involves no queue. One slow round trip would let a slow count pass.
func quickestRoundTrip(ch *amqp091.Channel) (time.Duration, error) {
	var times [3]time.Duration
	for i := range times {
		began := time.Now()
		if err := ch.Qos(1, 0, false); err != nil {
			return 0, err
		}
		times[i] = time.Since(began)
	}
	return slices.Min(times[:]), nil
}
