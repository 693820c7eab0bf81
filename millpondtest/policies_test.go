package millpondtest_test

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/millpondtest"
	"github.com/millpond-go/millpond/rabbitmq"
)

var errBoom = errors.New("boom")

// start runs a handler named "handler" on a topic.
func start(t *testing.T, config millpond.Config, topic string, handle message.NoPublishHandlerFunc) *millpondtest.Pond {
	config.Logger = slog.New(slog.DiscardHandler)
	pond, err := millpondtest.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pond.Close()) })
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	require.NoError(t, err)
	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("handler", topic, sub, handle)
	go func() { assert.NoError(t, router.Run(t.Context())) }()
	<-router.Running()
	return pond
}

func send(t *testing.T, pond *millpondtest.Pond, ids ...string) {
	for _, id := range ids {
		require.NoError(t, pond.Publisher().Publish("q", message.NewMessage(id, []byte(id))))
	}
}

func count(pond *millpondtest.Pond, kind delivery.Kind) int {
	return len(slices.DeleteFunc(pond.Outcomes(), func(o millpond.Outcome) bool { return o.Kind != kind }))
}

func TestWhenEachPolicyCallsTheHandlerAndHowItEnds(t *testing.T) {
	const m, h = time.Minute, time.Hour
	pathError := fmt.Errorf("wrapped: %w", &fs.PathError{Err: fs.ErrNotExist})
	rules := []retry.Rule{
		{When: retry.Is(fs.ErrPermission), Backoff: retry.Never},
		{When: retry.As[*fs.PathError](), Backoff: retry.Steps(h, 2*h)},
	}
	parent := retry.Config{Backoff: retry.Steps(m, m), Rules: rules, Immediate: 1, Jitter: 1, MaxAge: time.Second}
	for name, c := range map[string]struct {
		inherited, own retry.Config
		action         poison.Action
		err            error
		calls          string
		end            delivery.Kind
	}{
		"the default":           {err: errBoom, calls: "[0s 1s 11s 1m11s 11m11s 1h11m11s]"},
		"permanent":             {own: retry.Config{Immediate: 3}, err: retry.Permanent(errBoom), calls: "[0s]"},
		"a rule's backoff":      {own: retry.Config{Rules: rules}, err: pathError, calls: "[0s 1h0m0s 3h0m0s]"},
		"a rule to poison":      {own: retry.Config{Rules: rules, Immediate: 3}, err: fs.ErrPermission, calls: "[0s]"},
		"in place first":        {own: retry.Config{Backoff: retry.Steps(m), Immediate: 2}, err: errBoom, calls: "[0s 0s 0s 1m0s]"},
		"an age limit":          {own: retry.Config{MaxAge: 5 * m}, err: errBoom, calls: "[0s 1s 11s 1m11s]"},
		"a snooze's age":        {own: retry.Config{Backoff: retry.Never, MaxAge: 150 * m}, err: retry.Snooze(h), calls: "[0s 1h0m0s 2h0m0s]"},
		"After":                 {own: retry.Config{Backoff: retry.Steps(m, m)}, err: retry.After(errBoom, 7*m), calls: "[0s 7m0s 14m0s]"},
		"discard":               {own: retry.Config{Backoff: retry.Never}, action: poison.Discard, err: errBoom, calls: "[0s]", end: delivery.Discarded},
		"requeue":               {own: retry.Config{Backoff: retry.Steps(10 * h)}, action: poison.Requeue, err: errBoom, calls: "[0s 10h0m0s 10h0m1s 20h0m1s 20h0m2s]", end: delivery.Retried},
		"fields inherited":      {inherited: parent, err: errBoom, calls: "[0s 0s]"},
		"each field is off":     {inherited: parent, own: retry.Config{Rules: retry.NoRules, Immediate: retry.NoImmediate, Jitter: retry.NoJitter, MaxAge: retry.NoMaxAge}, err: pathError, calls: "[0s 1m0s 2m0s]"},
		"an error with no text": {own: retry.Config{Backoff: retry.Never}, err: errors.New(""), calls: "[0s]"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				began := time.Now()
				var calls []time.Duration
				pond := start(t, millpond.Config{
					Default:  millpond.Policy{Retry: c.inherited},
					Handlers: map[string]millpond.Policy{"handler": {Retry: c.own, Poison: poison.Config{Action: c.action}}},
				}, "q", func(msg *message.Message) error {
					assert.Equal(t, "job", string(msg.Payload), "each call gets the message as it came")
					clear(msg.Payload)
					calls = append(calls, time.Since(began))
					return c.err
				})
				send(t, pond, "job")
				time.Sleep(24 * h)

				outcomes := pond.Outcomes()
				assert.Equal(t, c.calls, fmt.Sprint(calls))
				if c.end == "" {
					c.end = delivery.Parked
					require.Len(t, pond.Parked("q"), 1)
					assert.NotEmpty(t, pond.Parked("q")[0].Reason)
				}
				assert.Equal(t, c.end, outcomes[len(outcomes)-1].Kind)
			})
		})
	}
}

func TestAnOutageOfHoursParksNoneOfALargeBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const backlog = 20_000
		var up atomic.Bool
		var failures atomic.Int32
		pond := start(t, millpond.Config{Default: millpond.Policy{Brake: brake.Config{Failures: 10}}}, "q", func(*message.Message) error {
			if up.Load() {
				return nil
			}
			failures.Add(1)
			return errBoom
		})
		for i := range backlog {
			send(t, pond, fmt.Sprint(i))
		}
		time.Sleep(3 * time.Hour)
		assert.InDelta(t, 10+3*120, failures.Load(), 10, "one probe every 30s")
		up.Store(true)
		time.Sleep(time.Minute)

		assert.Equal(t, []int{backlog, 9, 1, 1}, []int{count(pond, delivery.Handled), count(pond, delivery.Retried), count(pond, delivery.Paused), count(pond, delivery.Resumed)})
	})
}

func TestOneBadMessageNeitherTripsTheBrakeNorHoldsItShut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var down atomic.Bool
		config := brake.Config{Failures: 3, When: retry.Is(errBoom)}
		pond := start(t, millpond.Config{Default: millpond.Policy{Brake: config}}, "q", func(msg *message.Message) error {
			switch {
			case msg.UUID == "bad" || down.Load():
				return errBoom
			case len(msg.UUID) == 1:
				return errors.New("an error that does not count")
			}
			return nil
		})
		send(t, pond, "bad", "a", "b", "c")
		time.Sleep(2 * time.Hour)
		assert.Len(t, pond.Parked("q"), 4)
		assert.Zero(t, count(pond, delivery.Paused))

		down.Store(true)
		send(t, pond, "bad", "good-1", "good-2", "good-3")
		time.Sleep(time.Hour)
		assert.Equal(t, 1, count(pond, delivery.Paused))
		down.Store(false)
		time.Sleep(2 * time.Hour)
		assert.Equal(t, []int{3, 1}, []int{count(pond, delivery.Handled), count(pond, delivery.Resumed)})
		assert.Len(t, pond.Parked("q"), 5)
	})
}

func TestDelaysAndTopicRouting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		var got []string
		pond := start(t, millpond.Config{AMQP: amqp.NewDurableTopicConfig("", "events", "q")}, "order.*.#", func(msg *message.Message) error {
			got = append(got, fmt.Sprint(msg.UUID, " ", time.Since(began)))
			return nil
		})
		for id, wait := range map[string]time.Duration{"slow": 12 * time.Second, "quick": 10 * time.Second} {
			msg := message.NewMessage(id, nil)
			delay.Message(msg, delay.For(wait))
			require.NoError(t, pond.Publisher().Publish("order.eu", msg))
		}
		assert.ErrorIs(t, pond.Publisher().Publish("order", message.NewMessage("1", nil)), rabbitmq.ErrUnroutable)
		time.Sleep(time.Minute)

		require.Len(t, pond.Outcomes(), 2)
		assert.Equal(t, []string{"quick 10s", "slow 12s"}, got)
	})
}
