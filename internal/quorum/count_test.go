package quorum_test

import (
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestOneLongDelayDoesNotMakeAnEmptyQueueStalled(t *testing.T) {
	t.Parallel()
	const within = 2 * time.Second
	proxy := testenv.NewProxy(t, testenv.AMQPURL(t))
	ch := testenv.Channel(t, proxy.URL())
	_, err := ch.QueueDeclare("q", true, false, false, false, amqp091.Table{"x-queue-type": "quorum"})
	require.NoError(t, err)

	proxy.Stall()
	time.AfterFunc(within, proxy.Restore)
	q, err := quorum.Count(ch, "q", within)
	require.NoError(t, err)
	assert.Equal(t, amqp091.Queue{Name: "q"}, q)
}
