package deadletter_test

import (
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/wire"
)

// handMadeRetry declares a work queue whose rejects wait a moment and come back, and a queue to park in.
func (y *yard) handMadeRetry() (work, wait, parking string) {
	work, wait, parking = y.queue+".work", y.queue+".wait", y.queue+".parking"
	y.declare(work, amqp091.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": wait})
	y.declare(wait, amqp091.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": work, "x-message-ttl": int32(10)})
	y.declare(parking, nil)
	return work, wait, parking
}

func TestAMessageThatWentThroughAWaitQueueIsReplayedToTheQueueThatFailedIt(t *testing.T) {
	y := newYard(t)
	work, _, parking := y.handMadeRetry()
	y.publish(work, amqp091.Publishing{Body: []byte("order")})
	y.awaitDepth(work, 1)
	d, ok, err := y.ch.Get(work, false)
	require.True(t, ok, err)
	require.NoError(t, d.Reject(false))
	y.publish(parking, wire.Publishing(testenv.Take(t, y.url, work)))

	source := y.open(deadletter.Config{}).Foreign(parking)
	assert.Equal(t, "dead-lettered by the broker: rejected", list(t, source, everything)[0].Reason)
	counts, err := source.Destinations(t.Context(), everything, deadletter.ReplayOptions{})
	require.NoError(t, err)
	assert.Equal(t, []deadletter.DestinationCount{{RoutingKey: work, Count: 1}}, counts)
	_, err = source.Replay(t.Context(), everything, deadletter.ReplayOptions{})
	require.NoError(t, err)
	back := testenv.Take(t, y.url, work)
	assert.NotContains(t, back.Headers, "x-death", "it came straight")
	assert.Equal(t, work, wire.Original(back, work).RoutingKey)
}

func TestAMessageWhoseFailingQueueIsInDoubtStaysParkedUntilOneIsNamed(t *testing.T) {
	y := newYard(t)
	work, wait, parking := y.handMadeRetry()
	y.publish(wait, amqp091.Publishing{Body: []byte("sent to wait by its consumer")})
	y.publish(parking, wire.Publishing(testenv.Take(t, y.url, work)))
	death := func(queue, reason string) any {
		return amqp091.Table{"queue": queue, "reason": reason, "count": int64(1), "time": time.Unix(9, 0), "exchange": "", "routing-keys": []any{queue}}
	}
	failedInTwo := []any{death(wait, "expired"), death(work, "rejected"), death(y.queue, "delivery_limit")}
	y.publish(parking, amqp091.Publishing{Headers: amqp091.Table{"x-death": failedInTwo}})

	source := y.open(deadletter.Config{}).Foreign(parking)
	progress, err := source.Replay(t.Context(), everything, deadletter.ReplayOptions{})
	assert.ErrorIs(t, err, deadletter.ErrNoDestination)
	assert.ErrorContains(t, err, "--to")
	assert.Zero(t, progress.Done)
	_, err = source.Replay(t.Context(), everything, deadletter.ReplayOptions{To: work})
	require.NoError(t, err)
	y.awaitDepth(work, 2)
}
