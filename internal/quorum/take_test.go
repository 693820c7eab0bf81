package quorum_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"math"
	"net"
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

// lateDeliveries keeps a connection's deliveries back until just before one of its queue.declare-ok answers.
type lateDeliveries struct {
	net.Conn
	ready, kept bytes.Buffer
	answersLeft int
}

func (c *lateDeliveries) Read(p []byte) (int, error) {
	const methodFrame, declareOk, deliver = 1, "\x00\x32\x00\x0b", "\x00\x3c\x00\x3c"
	for c.ready.Len() == 0 {
		head := make([]byte, 7)
		if _, err := io.ReadFull(c.Conn, head); err != nil {
			return 0, err
		}
		rest := make([]byte, binary.BigEndian.Uint32(head[3:])+1)
		if _, err := io.ReadFull(c.Conn, rest); err != nil {
			return 0, err
		}
		if head[0] == methodFrame && string(rest[:4]) == declareOk {
			c.answersLeft--
		}
		to := &c.ready
		if c.answersLeft <= 0 {
			_, _ = c.kept.WriteTo(to)
		} else if head[0] != methodFrame || string(rest[:4]) == deliver {
			to = &c.kept
		}
		to.Write(append(head, rest...))
	}
	return c.ready.Read(p)
}

func TestAQueueIsNotEmptyThoughItsDeliveriesAreLate(t *testing.T) {
	t.Parallel()
	t.Run("as for a client that is short of CPU", func(t *testing.T) { assert.Len(t, holdLate(t, 2), 1) })
	t.Run("as from a node that lags", func(t *testing.T) { assert.Empty(t, holdLate(t, math.MaxInt)) })
}

// holdLate reads a queue of one message, which must not be taken for empty.
func holdLate(t *testing.T, lateByAnswers int) []amqp091.Delivery {
	url := testenv.AMQPURL(t)
	ch := testenv.Channel(t, url)
	_, err := ch.QueueDeclare("q", true, false, false, false, amqp091.Table{"x-queue-type": "quorum"})
	require.NoError(t, err)
	require.NoError(t, ch.Confirm(false))
	confirmation, err := ch.PublishWithDeferredConfirm("", "q", false, false, amqp091.Publishing{})
	require.NoError(t, err)
	require.True(t, confirmation.Wait())

	conn, err := amqp091.DialConfig(url, amqp091.Config{Dial: func(network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(t.Context(), network, address)
		return &lateDeliveries{Conn: conn, answersLeft: lateByAnswers}, err
	}})
	require.NoError(t, err)
	defer conn.Close()
	late, err := conn.Channel()
	require.NoError(t, err)

	held, isEmpty, err := quorum.Hold(late, "q", t.Name(), 5)
	require.NoError(t, err)
	assert.False(t, isEmpty)
	return held
}
