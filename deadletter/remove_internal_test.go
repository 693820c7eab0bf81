package deadletter

import (
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

func TestAMessageThatArrivesAsItsQueueIsDeletedIsParked(t *testing.T) {
	t.Parallel()
	url, scheme := testenv.AMQPURL(t), topology.Scheme{}
	client, err := Open(Config{URL: url})
	require.NoError(t, err)
	defer client.Close()
	conn, err := client.conn(t.Context())
	require.NoError(t, err)
	ch := testenv.Channel(t, url)
	require.NoError(t, ch.Confirm(false))
	exit := layout.Of(scheme).Exit(topology.Destination{RoutingKey: "q"}) // whose TTL of 0 must not beat the consumer
	exit.Bindings = nil

	for _, queue := range []topology.Queue{scheme.Tier("q", time.Hour, 0), exit} {
		require.NoError(t, topology.Declare(conn, topology.Plan{Queues: []topology.Queue{queue}}))
		r := &remover{client: client, workQueue: "q", refused: map[string]string{}}
		watched, err := r.watch(t.Context(), conn, queue.Name)
		require.NoError(t, err)
		sent, err := ch.PublishWithDeferredConfirm("", queue.Name, false, false, amqp091.Publishing{Body: []byte(queue.Name)})
		require.NoError(t, err)
		require.True(t, sent.Wait())

		require.NoError(t, r.delete(t.Context(), queue.Name, watched))
		require.ErrorIs(t, r.refusal(), ErrInUse)
		parked := Decode(testenv.Take(t, url, scheme.CatchAll().Name))
		require.Equal(t, queue.Name, string(parked.Body))
		require.Equal(t, "q", parked.Queue)
	}
}
