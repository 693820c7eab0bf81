package deadletter_test

import (
	"fmt"
	"io"
	"testing"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

const maxMessageSize = 100_000

// One private broker serves every case that needs its settings or its insides.
func TestOnABrokerOfItsOwn(t *testing.T) {
	t.Parallel()
	broker := testenv.StartRabbitMQ(t, fmt.Sprint("max_message_size = ", maxMessageSize))
	t.Run("a body past the limit is named before anything is imported", func(t *testing.T) { testBodyPastTheLimit(t, broker) })
	t.Run("a stalled DLQ never reads as empty", func(t *testing.T) { testStalledDLQ(t, broker) })
	t.Run("a replay that meets the consumer timeout sends nothing twice", func(t *testing.T) { testConsumerTimeout(t, broker) })
}

func testStalledDLQ(t *testing.T, broker *testenv.RabbitMQ) {
	for name, c := range map[string]struct{ stall, resume string }{
		"too slow":  {"sys:suspend(%s).", "sys:resume(%s)."},
		"no leader": {"ra:stop_server(quorum_queues, {%s, node()}).", "ra:restart_server(quorum_queues, {%s, node()})."},
	} {
		t.Run(name, func(t *testing.T) {
			y := newYardOn(t, broker.URL())
			y.park(7)
			process := fmt.Sprintf("'%%2F_%s'", y.dlq)
			broker.Ctl("eval", fmt.Sprintf(c.stall, process))

			ctx := t.Context()
			var calls errgroup.Group
			for name, call := range map[string]func(*deadletter.Source) error{
				"count":   func(s *deadletter.Source) error { return errorOf(s.Count(ctx, everything)) },
				"get":     func(s *deadletter.Source) error { return errorOf(s.Get(ctx, "m1")) },
				"summary": func(s *deadletter.Source) error { return errorOf(s.Groups(ctx, everything)) },
				"export":  func(s *deadletter.Source) error { return errorOf(s.Export(ctx, io.Discard, everything, nil)) },
				"replay": func(s *deadletter.Source) error {
					return errorOf(s.Replay(ctx, everything, deadletter.ReplayOptions{}))
				},
				"purge": func(s *deadletter.Source) error { return errorOf(s.Purge(ctx, everything, deadletter.PurgeOptions{})) },
			} {
				source := y.source()
				calls.Go(func() error {
					assert.ErrorIs(t, call(source), deadletter.ErrStalled, name)
					return nil
				})
			}
			require.NoError(t, calls.Wait())

			broker.Ctl("eval", fmt.Sprintf(c.resume, process))
			y.awaitDepth(y.dlq, 7)
			for range 7 {
				assert.False(t, testenv.Take(t, y.url, y.dlq).Redelivered, "asking must use up no delivery")
			}
		})
	}
}

func errorOf[T any](_ T, err error) error { return err }

func TestAnEmptyQueueOfEitherTypeCountsAsZero(t *testing.T) {
	y := newYard(t)
	for _, kind := range []string{"classic", "quorum"} {
		y.declare(y.queue+kind, amqp091.Table{"x-queue-type": kind})
		n, err := y.open(deadletter.Config{}).Foreign(y.queue+kind).Count(t.Context(), everything)
		require.NoError(t, err)
		assert.Zero(t, n)
	}
}
