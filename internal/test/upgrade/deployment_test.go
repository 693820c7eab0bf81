package upgrade

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/jackc/pgx/v5"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

// deployment is a vhost and a database schema that both releases use. The work queue is orders.
type deployment struct {
	t      *testing.T
	url    string
	env    []string
	db     *pgx.Conn
	ch     *amqp091.Channel
	client *deadletter.Client
}

func newDeployment(t *testing.T) *deployment {
	t.Parallel()
	url, management, postgres := testenv.AMQPURL(t), testenv.ManagementURL(t), testenv.PostgresURL(t)
	d := &deployment{t: t, url: url, ch: testenv.Channel(t, url), env: []string{
		"AMQP_URL=" + url, "RABBITMQ_MANAGEMENT_URL=" + management, "POSTGRES_URL=" + postgres, "REDIS_URL=" + testenv.RedisURL(t),
	}}
	var err error
	d.db, err = pgx.Connect(t.Context(), postgres)
	require.NoError(t, err)
	t.Cleanup(func() { _ = d.db.Close(t.Context()) })
	d.query("CREATE TABLE charges (uuid text)") // what the handler writes under the inbox
	d.client, err = deadletter.Open(deadletter.Config{URL: url, ManagementURL: management})
	require.NoError(t, err)
	t.Cleanup(func() { _ = d.client.Close() })
	return d
}

func (d *deployment) query(sql string) []string {
	d.t.Helper()
	rows, _ := d.db.Query(d.t.Context(), sql) // CollectRows returns the error.
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(d.t, err)
	return values
}

// send publishes to orders as a producer in another language might.
func (d *deployment) send(messages ...amqp091.Publishing) {
	d.t.Helper()
	for _, p := range messages {
		require.NoError(d.t, d.ch.Publish("", "orders", false, false, p))
	}
}

// order has a binary body, typed headers and properties, so that a loss of any of them shows.
func order(uuid string) amqp091.Publishing {
	return amqp091.Publishing{
		Body: []byte(uuid + "\x00\xff é"), DeliveryMode: amqp091.Persistent, Expiration: "86400000", Timestamp: time.Unix(1700000000, 0),
		ContentType: "application/octet-stream", CorrelationId: "flow-" + uuid, MessageId: "id-" + uuid, Type: "Order", AppId: "shop", ReplyTo: "replies",
		Headers: amqp091.Table{
			amqp.DefaultMessageUUIDHeaderKey: uuid, "name": "OrderPlaced", "cents": int64(1) << 40, "raw": []byte{0, 0xff},
			"lines": []any{amqp091.Table{"price": amqp091.Decimal{Scale: 2, Value: 1999}}, true},
		},
	}
}

func (d *deployment) parked() (messages []deadletter.Message) {
	d.t.Helper()
	for m, err := range d.client.Source("orders").List(d.t.Context(), deadletter.Filter{}) {
		require.NoError(d.t, err)
		messages = append(messages, m)
	}
	return messages
}

func (d *deployment) awaitDepth(queue string, n int) {
	d.t.Helper()
	require.Eventually(d.t, func() bool { return testenv.Depth(d.t, d.url, queue) == n }, testpond.Patience, 5*testpond.Tick, "%d in %s", n, queue)
}

func uuids(events []event) (ids []string) {
	for _, e := range events {
		ids = append(ids, e.UUID)
	}
	return ids
}

func contents(calls []event) (all []string) {
	for _, call := range calls {
		all = append(all, call.Content)
	}
	return all
}
