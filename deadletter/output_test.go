package deadletter_test

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/rabbitmq"
	"github.com/millpond-go/millpond/topology"
)

// output is the parked form of a message that a handler returned for d's exchange and key.
func (y *yard) output(d amqp091.Delivery) amqp091.Publishing {
	p := wire.Copy(d, delivery.Record{Queue: y.queue, Parked: time.Now(), Reason: "312 NO_ROUTE", Handler: "billing", Topic: "charged"})
	p.Headers[wire.HeaderOutput] = "true"
	return p
}

func TestAnOutputReachesItsDestinationAsTheMessageItWas(t *testing.T) {
	y := newYard(t)
	login, err := amqp091.ParseURI(y.url)
	require.NoError(t, err)
	event := exotic()
	event.Exchange, event.RoutingKey, event.UserId = "amq.direct", y.queue+".charged", login.Username
	event.Headers[delivery.CauseKey] = "stamp.0"
	y.publish(y.dlq, y.output(event))
	source := y.source()
	first := list(t, source, everything)[0]
	to, _ := first.Destination()
	assert.Equal(t, []any{true, y.queue, topology.Destination{Exchange: "amq.direct", RoutingKey: event.RoutingKey}}, []any{first.Output, first.Queue, to})

	_, err = source.Replay(t.Context(), everything, deadletter.ReplayOptions{})
	assert.ErrorIs(t, err, rabbitmq.ErrUnroutable)
	assert.ErrorContains(t, err, event.RoutingKey)

	var file bytes.Buffer
	_, err = source.Export(t.Context(), &file, everything, nil)
	require.NoError(t, err)
	assert.Contains(t, file.String(), "millpond-renewed")
	assert.Regexp(t, `^{"version":2,.*"output":{"exchange":"amq.direct","routing_key":"\w+.charged"}`, file.String())
	_, err = source.Purge(t.Context(), everything, deadletter.PurgeOptions{})
	require.NoError(t, err)
	_, err = source.Import(t.Context(), bytes.NewReader(file.Bytes()), deadletter.ImportOptions{})
	require.NoError(t, err)
	assert.Equal(t, []string{first.ID}, ids(list(t, source, everything)))

	listener := y.queue + ".listener"
	y.declare(listener, nil)
	require.NoError(t, y.ch.QueueBind(listener, event.RoutingKey, "amq.direct", false, nil))
	left, err := y.ch.QueueDelete(y.queue, false, false, false) // which an output does not need
	require.NoError(t, err)
	assert.Zero(t, left)
	_, err = source.Replay(t.Context(), everything, deadletter.ReplayOptions{})
	require.NoError(t, err)
	got := testenv.Take(t, y.url, listener)
	assert.Equal(t, wire.Publishing(event), wire.Publishing(got))
	assert.Equal(t, []string{"amq.direct", event.RoutingKey}, []string{got.Exchange, got.RoutingKey})
	y.awaitDepth(y.dlq, 0)
}

func TestARefusedOutputStaysParkedAndItsNeighboursAreSentOnce(t *testing.T) {
	y := newYard(t)
	listener := y.queue + ".listener"
	y.declare(listener, amqp091.Table{"x-queue-type": "quorum"})
	var outputs []amqp091.Publishing
	for i := range 100 {
		d := amqp091.Delivery{RoutingKey: listener, Body: fmt.Append(nil, i), DeliveryMode: amqp091.Persistent}
		switch i {
		case 50:
			d.Exchange = "deleted"
		case 90:
			d.UserId = "another login"
		}
		outputs = append(outputs, y.output(d))
	}
	y.publish(y.dlq, outputs...)
	y.park(3)

	progress, err := y.source().Replay(t.Context(), everything, deadletter.ReplayOptions{})
	assert.ErrorContains(t, err, "2 could not be replayed and stay parked")
	assert.ErrorContains(t, err, "no exchange 'deleted'")
	assert.Equal(t, 101, progress.Done)
	y.awaitDepth(listener, 98)
	y.awaitDepth(y.queue, 3)

	_, err = y.source().Replay(t.Context(), everything, deadletter.ReplayOptions{To: y.queue})
	require.NoError(t, err)
	y.awaitDepth(y.queue, 5)
	for range 5 {
		assert.NotContains(t, testenv.Take(t, y.url, y.queue).Headers, wire.HeaderOutput)
	}
}

func TestAnOutputThatLostItsRouteIsNotSentToTheWorkQueue(t *testing.T) {
	y := newYard(t)
	p := y.output(amqp091.Delivery{})
	delete(p.Headers, wire.HeaderRoutingKey)
	y.publish(y.dlq, p)
	_, err := y.source().Replay(t.Context(), everything, deadletter.ReplayOptions{})
	assert.ErrorIs(t, err, deadletter.ErrNoDestination)
	y.awaitDepth(y.dlq, 1)
}
