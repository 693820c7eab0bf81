package testenv_test

import (
	"errors"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestQueueBehindProxy(t *testing.T) {
	url, queue := testenv.AMQPURL(t), testenv.Name(t)
	require.Equal(t, -1, testenv.Depth(t, url, queue))

	proxy := testenv.NewProxy(t, url)
	ch := testenv.Channel(t, proxy.URL())
	_, err := ch.QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(t, err)
	require.Equal(t, 1, proxy.Open())

	var listed struct{ Name string }
	testenv.Management(t, http.MethodGet, "/api/queues/"+testenv.VHost(url)+"/"+queue, nil, &listed)
	require.Equal(t, queue, listed.Name)

	proxy.Stall()
	require.NoError(t, ch.Publish("", queue, false, false, amqp091.Publishing{Body: []byte("held")}))
	require.Zero(t, testenv.Depth(t, url, queue))
	proxy.Restore()
	require.Equal(t, "held", string(testenv.Take(t, url, queue).Body))

	proxy.Refuse()
	proxy.Cut()
	require.Zero(t, proxy.Open())
	require.Eventually(t, ch.IsClosed, 10*time.Second, 10*time.Millisecond)
	_, err = amqp091.Dial(proxy.URL())
	require.Error(t, err)
	proxy.Restore()
	require.Zero(t, testenv.Depth(t, proxy.URL(), queue))
}

func TestTakeWaitsForAQuorumQueueThatIsBeingDeclared(t *testing.T) {
	url := testenv.AMQPURL(t)
	// Many at once slow each other down, which leaves time to meet one half made.
	const n = 30
	prefix, sent := testenv.Name(t), make(chan error, n)
	var channels []*amqp091.Channel
	for range n {
		channels = append(channels, testenv.Channel(t, url))
	}
	for i, ch := range channels {
		go func() {
			queue := prefix + strconv.Itoa(i)
			_, err := ch.QueueDeclare(queue, true, false, false, false, amqp091.Table{"x-queue-type": "quorum"})
			sent <- errors.Join(err, ch.Publish("", queue, false, false, amqp091.Publishing{Body: []byte(queue)}))
		}()
	}
	for i := range n {
		queue := prefix + strconv.Itoa(n-1-i)
		require.Equal(t, queue, string(testenv.Take(t, url, queue).Body))
		require.NoError(t, <-sent)
	}
}

func TestPostgresSchemasAreApart(t *testing.T) {
	for range 2 {
		execSQL(t, testenv.PostgresURL(t), "CREATE TABLE orders ()")
	}
}

func TestPostgresSurvivesKill(t *testing.T) {
	server := testenv.StartPostgres(t)
	execSQL(t, server.URL(), "CREATE TABLE orders ()")
	server.Kill()
	server.Start()
	execSQL(t, server.URL(), "SELECT FROM orders")
}

func TestRedisSurvivesKill(t *testing.T) {
	server := testenv.StartRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	options, err := redis.ParseURL(server.URL())
	require.NoError(t, err)
	client := redis.NewClient(options)
	defer client.Close()

	require.NoError(t, client.Set(t.Context(), "key", "kept", 0).Err())
	server.Kill()
	server.Start()
	require.Equal(t, "kept", client.Get(t.Context(), "key").Val())
}

func execSQL(t *testing.T, url, statement string) {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	_, err = conn.Exec(t.Context(), statement)
	require.NoError(t, err)
}
