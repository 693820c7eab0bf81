package keepalive_test

import (
	"log/slog"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/keepalive"
	"github.com/millpond-go/millpond/internal/letter"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/testenv"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

func TestKeepingCostsNoMessageUnderADeliveryLimit(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	testenv.SetPolicy(t, url, "strict", ".", 0, testenv.Policy{"delivery-limit": 2})
	testenv.SetPolicy(t, url, "full", "^full", 1, testenv.Policy{"delivery-limit": 2, "max-length": 1})
	var scheme topology.Scheme
	dlq, full, suspects, rung := scheme.DLQ("q"), scheme.DLQ("full"), scheme.Suspects("q"), scheme.Siblings(time.Hour, 0)[0]
	queues := []topology.Queue{dlq, full, suspects, rung, scheme.Tier("q", time.Hour, 0)}
	ch := testenv.Channel(t, url)
	require.NoError(t, ch.Confirm(false))
	parked := amqp091.Publishing{MessageId: "m", Body: []byte("kept"), Headers: amqp091.Table{"n": int64(7)}}
	publish := func(queue string) bool {
		confirmation, err := ch.PublishWithDeferredConfirm("", queue, false, false, parked)
		require.NoError(t, err)
		return confirmation.Wait()
	}
	for _, q := range queues {
		_, err := ch.QueueDeclare(q.Name, true, false, false, false, q.Arguments)
		require.NoError(t, err)
		require.True(t, publish(q.Name))
	}
	inFull := 1
	for publish(full.Name) { // a quorum queue refuses a little late
		inFull++
	}

	keeper := keepalive.New(link.Config{URLs: []string{url}, Logger: slog.Default()})
	defer keeper.Close()
	keeper.Add(append(queues, scheme.DLQ("missing"))...)
	for range 8 {
		keeper.Renew(t.Context())
	}

	for _, q := range queues {
		want := 1
		if q.Name == full.Name {
			want = inFull
		}
		assert.Eventually(t, func() bool { return testenv.Depth(t, url, q.Name) == want }, 30*time.Second, 50*time.Millisecond, q.Name)
	}
	assert.False(t, testenv.Take(t, url, suspects.Name).Redelivered)
	assert.False(t, testenv.Take(t, url, rung.Name).Redelivered)
	kept := testenv.Take(t, url, dlq.Name)
	assert.Contains(t, kept.Headers, wire.HeaderRoutingKey, "it is a copy")
	assert.Equal(t, letter.Read(amqp091.Delivery{MessageId: "m", Body: parked.Body, Headers: parked.Headers}).ID, letter.Read(kept).ID)
}
