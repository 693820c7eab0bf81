package watch

import (
	"testing"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

func TestADLQDoesNotSeemToEmptyWhileItIsRead(t *testing.T) {
	url, queue := testenv.AMQPURL(t), testenv.Name(t)
	ch := testenv.Channel(t, url)
	_, err := ch.QueueDeclare(queue+".dlq", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, ch.Publish("", queue+".dlq", false, false, amqp091.Publishing{}))
	client, err := deadletter.Open(deadletter.Config{URL: url})
	require.NoError(t, err)
	defer client.Close()
	w := &Watcher{Client: client, Queues: []string{queue}}
	parked := func() int {
		status, err := w.Status(t.Context())
		require.NoError(t, err)
		return status.Queues[0].Parked()
	}
	require.Eventually(t, func() bool { return parked() == 1 }, testpond.Patience, testpond.Tick)

	for _, err := range client.Source(queue).List(t.Context(), deadletter.Filter{}) {
		require.NoError(t, err)
		assert.Zero(t, testenv.Depth(t, url, queue+".dlq"))
		assert.Equal(t, 1, parked())
	}
}
