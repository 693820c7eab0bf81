package quorum_test

import (
	"testing"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestAQueueIsNotEmptyWhileAnotherReaderHoldsAMessage(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	first, second := testenv.Channel(t, url), testenv.Channel(t, url)
	_, err := first.QueueDeclare("q", true, false, false, false, amqp091.Table{"x-queue-type": "quorum"})
	require.NoError(t, err)
	require.NoError(t, first.Publish("", "q", false, false, amqp091.Publishing{}))
	take := func(ch *amqp091.Channel, count int) (taken []amqp091.Delivery, isEmpty bool) {
		taken, isEmpty, err := quorum.Hold(ch, "q", t.Name(), count)
		require.NoError(t, err)
		require.NoError(t, ch.Cancel(t.Name(), false))
		return taken, isEmpty
	}

	held, isEmpty := take(first, 5)
	require.Len(t, held, 1)
	assert.False(t, isEmpty, "more may have been on their way")
	taken, isEmpty := take(second, 5)
	assert.Empty(t, taken)
	assert.False(t, isEmpty)

	require.NoError(t, held[0].Ack(false))
	_, isEmpty = take(second, 5)
	assert.True(t, isEmpty)
}
