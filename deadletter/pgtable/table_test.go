package pgtable_test

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

func newTable(t *testing.T, url string, config pgtable.Config) (*pgtable.Table, *pgxpool.Pool) {
	pool, err := pgxpool.New(context.Background(), url)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	table, err := pgtable.New(pool, config)
	require.NoError(t, err)
	return table, pool
}

// failing is a service whose handler fails every message into a table.
type failing struct {
	*testpond.Service
	calls  testpond.Calls
	pool   *pgxpool.Pool
	source *deadletter.Source
}

func startFailing(t *testing.T, databaseURL string) *failing {
	table, pool := newTable(t, databaseURL, pgtable.Config{})
	require.NoError(t, table.CreateTable(t.Context()))
	f := &failing{pool: pool, Service: testpond.New(t, millpond.Config{Default: millpond.Policy{
		Retry: retry.Config{Backoff: retry.Never}, Poison: poison.Config{Action: poison.ParkIn(table)},
	}})}
	f.Handle(4, func(msg *message.Message) error { f.calls.Add(msg); return errors.New("order 7 is\x00broken\xff") })
	client, err := deadletter.Open(deadletter.Config{URL: f.URL, Store: table})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	f.source = client.Source(f.Queue)
	return f
}

func (f *failing) count(t *testing.T) int {
	n, err := f.source.Count(t.Context(), deadletter.Filter{})
	require.NoError(t, err)
	return n
}

func TestAMessageIsStoredWholeAndSearchable(t *testing.T) {
	t.Parallel()
	f := startFailing(t, testenv.PostgresURL(t))
	sent := amqp091.Publishing{
		MessageId: "id\x00", ContentType: "x", Body: []byte("\x00\xff"),
		Headers: amqp091.Table{"n": int64(1<<62 + 1), "junk\x00": "\xff\x00", "nested": amqp091.Table{"b": []byte{0}}},
	}
	require.NoError(t, testenv.Channel(t, f.URL).Publish("", f.Queue, false, false, sent))
	f.Await(delivery.Parked, 1)

	var id string
	require.NoError(t, f.pool.QueryRow(t.Context(), `SELECT id FROM millpond_dead_letters
		WHERE queue = $1 AND handler = 'handler' AND reason LIKE 'order 7%' AND retries = 0 AND parked >= first_failed`, f.Queue).Scan(&id))
	m, err := f.source.Get(t.Context(), id)
	require.NoError(t, err)
	assert.Equal(t, sent, m.Publishing)
}

func TestARepeatMakesNoSecondRowButDistinctMessagesNeverMerge(t *testing.T) {
	t.Parallel()
	f := startFailing(t, testenv.PostgresURL(t))
	ch := testenv.Channel(t, f.URL)
	for _, p := range []amqp091.Publishing{
		{MessageId: "1", Body: []byte("a")}, {MessageId: "1", Body: []byte("a")},
		{MessageId: "1", Body: []byte("b")}, {MessageId: "2", Body: []byte("a")},
		{}, {},
	} {
		require.NoError(t, ch.Publish("", f.Queue, false, false, p))
	}
	f.Await(delivery.Parked, 6)
	assert.Equal(t, 5, f.count(t))
}

func TestAMessageThatFailsStraightBackIsParkedAgain(t *testing.T) {
	t.Parallel()
	f := startFailing(t, testenv.PostgresURL(t))
	const n = 40
	f.Send(f.Queue, strings.Split(strings.Repeat("a", n), "")...)
	f.Await(delivery.Parked, n)
	// The rate keeps the rows locked while the first copies fail again.
	progress, err := f.source.Replay(t.Context(), deadletter.Filter{}, deadletter.ReplayOptions{Rate: 200})
	require.NoError(t, err)
	assert.Equal(t, n, progress.Done)
	f.Await(delivery.Parked, 2*n)
	assert.Equal(t, n, f.count(t))
}

func TestTheMessageWaitsInTheBrokerWhileTheDatabaseIsDown(t *testing.T) {
	t.Parallel()
	proxy := testenv.NewProxy(t, testenv.PostgresURL(t))
	f := startFailing(t, proxy.URL())
	proxy.Refuse()
	proxy.Cut()
	f.Send(f.Queue, "a")
	f.Await(delivery.PutOff, 1)
	proxy.Restore()
	f.Await(delivery.Parked, 1)
	assert.Equal(t, 1, f.count(t))
	assert.Len(t, f.calls.Of("a"), 1)
}

func TestImportPurgeAndExportNeedNoBroker(t *testing.T) {
	t.Parallel()
	url, config := testenv.PostgresURL(t), pgtable.Config{Table: `Dead "letters"; {index}`}
	table, _ := newTable(t, url, config)
	_, err := table.Counts(t.Context())
	require.ErrorContains(t, err, "call CreateTable")
	var instances errgroup.Group
	for range 6 {
		other, _ := newTable(t, url, config)
		instances.Go(func() error { return other.CreateTable(t.Context()) })
	}
	require.NoError(t, instances.Wait())

	client, err := deadletter.Open(deadletter.Config{Store: table})
	require.NoError(t, err)
	defer client.Close()
	file := strings.Repeat(`{"version":1,"body":"keep"}`+"\n"+`{"version":1,"body":"","headers":{"reason_poisoned":"drop"}}`+"\n", 600)
	for _, queue := range []string{"a", "b"} {
		_, err = client.Source(queue).Import(t.Context(), strings.NewReader(file), deadletter.ImportOptions{})
		require.NoError(t, err)
	}
	_, err = client.Source("a").Purge(t.Context(), deadletter.Filter{Error: "drop"}, deadletter.PurgeOptions{})
	require.NoError(t, err)
	counts, err := table.Counts(t.Context())
	require.NoError(t, err)
	assert.Equal(t, map[string]int{"a": 600, "b": 1200}, counts)
	var exported bytes.Buffer
	_, err = client.Source("a").Export(t.Context(), &exported, deadletter.Filter{}, nil)
	require.NoError(t, err)
	assert.Equal(t, 600, strings.Count(exported.String(), `"body":"keep"`))
}

func TestAScanGivesAgainWhatItsVisitorDidNotSee(t *testing.T) {
	t.Parallel()
	table, _ := newTable(t, testenv.PostgresURL(t), pgtable.Config{})
	require.NoError(t, table.CreateTable(t.Context()))
	const bodies = "abcdefghijklmnopqrstuvwxyz"
	var messages []amqp091.Delivery
	for _, body := range []byte(bodies) {
		messages = append(messages, amqp091.Delivery{Body: []byte{body}})
	}
	require.NoError(t, table.Add(t.Context(), "q", messages))
	for _, removes := range []bool{false, true} {
		var seen string
		require.NoError(t, table.Scan(t.Context(), deadletter.Scan{
			Queue: "q", MaxPage: 20, MaxBytes: 100, Removes: removes,
			Visit: func(page []amqp091.Delivery, _ int) (int, []int, error) {
				seen += string(page[0].Body)
				return 1, []int{0}, nil
			},
		}))
		assert.Equal(t, bodies, seen)
	}
	counts, err := table.Counts(t.Context())
	require.NoError(t, err)
	assert.Empty(t, counts)
}
