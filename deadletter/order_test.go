package deadletter_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

// accounts is an ordered service. A body "a.2" has the key "a".
type accounts struct {
	*testpond.Service
	t      *testing.T
	config millpond.Config
	client *deadletter.Client
	keys   *deadletter.Order

	mu      sync.Mutex
	failing []string
	handled []string
}

var waitsAnHour = retry.Steps(time.Hour, time.Hour)

// newAccounts parks in table, if that is not nil.
func newAccounts(t *testing.T, backoff retry.Backoff, table *pgtable.Table, failing ...string) *accounts {
	a := &accounts{t: t, failing: failing}
	a.config = millpond.Config{AMQP: testpond.QueueConfig(testenv.AMQPURL(t), "classic"), Default: millpond.Policy{
		Retry: retry.Config{Backoff: backoff}, Brake: brake.Config{Failures: brake.Never},
		Order: order.Config{Store: order.NewMemoryStore(), Key: order.ByFunc(func(msg *message.Message) string {
			key, _, _ := strings.Cut(string(msg.Payload), ".")
			return key
		})},
	}}
	tools := deadletter.Config{URL: a.config.AMQP.Connection.AmqpURI, ManagementURL: testenv.ManagementURL(t)}
	if table != nil {
		a.config.Default.Poison.Action, tools.Store = poison.ParkIn(table), table
	}
	a.start()
	var err error
	a.client, err = deadletter.Open(tools)
	require.NoError(t, err)
	t.Cleanup(func() { _ = a.client.Close() })
	a.keys = a.client.Order(a.Queue)
	return a
}

func (a *accounts) start() {
	a.Service = testpond.New(a.t, a.config)
	a.Queue = "accounts"
	a.Handle(4, func(msg *message.Message) error {
		a.mu.Lock()
		defer a.mu.Unlock()
		if slices.Contains(a.failing, string(msg.Payload)) {
			return errors.New("frozen account")
		}
		a.handled = append(a.handled, string(msg.Payload))
		return nil
	})
}

func (a *accounts) mend() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.failing = nil
}

func (a *accounts) awaitHandled(want ...string) {
	a.t.Helper()
	handled := func() []string {
		a.mu.Lock()
		defer a.mu.Unlock()
		return slices.Clone(a.handled)
	}
	assert.Eventually(a.t, func() bool { return len(handled()) >= len(want) }, testpond.Patience, testpond.Tick)
	require.Equal(a.t, want, handled())
	assert.Empty(a.t, a.Outcomes(delivery.OrderLost))
}

func (a *accounts) key(name string) deadletter.BlockedKey {
	a.t.Helper()
	key, err := a.keys.Get(a.t.Context(), name)
	require.NoError(a.t, err)
	return key
}

func (a *accounts) parked() (bodies []string) {
	for _, m := range list(a.t, a.client.Source(a.Queue), everything) {
		bodies = append(bodies, string(m.Body))
	}
	return bodies
}

func bodiesOf(key string, n int) (bodies []string) {
	for i := range n {
		bodies = append(bodies, fmt.Sprint(key, ".", i))
	}
	return bodies
}

func done(t *testing.T, want int) func(deadletter.Progress, error) {
	return func(progress deadletter.Progress, err error) {
		t.Helper()
		require.NoError(t, err)
		require.Equal(t, want, progress.Done)
	}
}

func TestAWaitingKeyIsListedReplayedWokenAndSkipped(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("k", 300)
	a, ctx := newAccounts(t, waitsAnHour, nil, "a.0", "A.0", long+".0"), t.Context()
	began := time.Now()
	a.Send(a.Queue, bodiesOf("a", 40)...)
	a.Await(delivery.Blocked, 39)
	a.Send(a.Queue, slices.Concat(bodiesOf("A", 3), bodiesOf(long, 3))...)
	a.Await(delivery.Blocked, 43)

	keys, total, err := a.keys.List(ctx, 1)
	require.NoError(t, err)
	require.Len(t, keys, 1)
	assert.Equal(t, 3, total)
	assert.Equal(t, []any{"a", "frozen account", 39, false}, []any{keys[0].Key, keys[0].Error, keys[0].Behind, keys[0].Parked})
	assert.WithinRange(t, keys[0].Since, began, time.Now())
	assert.WithinDuration(t, began.Add(time.Hour), keys[0].Due, time.Minute)
	_, err = a.keys.Get(ctx, "a ")
	require.ErrorIs(t, err, deadletter.ErrNotBlocked)

	waiting := a.client.Waiting(a.Queue)
	_, err = waiting.Park(ctx, deadletter.Filter{OrderKey: "A"}, deadletter.WaitingOptions{})
	require.ErrorContains(t, err, "3 have a place in their keys' order")

	skipped := a.key("A")
	done(t, 2)(a.keys.Skip(ctx, skipped, deadletter.SkipOptions{}))
	a.awaitHandled("A.1", "A.2")
	assert.Equal(t, []string{"A.0"}, a.parked())

	a.mend()
	done(t, 40)(a.keys.Replay(ctx, "a", deadletter.KeyOptions{}))
	want := append([]string{"A.1", "A.2"}, bodiesOf("a", 40)...)
	a.awaitHandled(want...)

	// Only the first has failed, and the others follow it.
	done(t, 1)(waiting.Wake(ctx, deadletter.Filter{Error: "frozen", OrderKey: long}, deadletter.WaitingOptions{}))
	a.awaitHandled(append(want, bodiesOf(long, 3)...)...)
	left, err := waiting.Count(ctx, everything)
	require.NoError(t, err)
	assert.Zero(t, left)
}

func TestAWakeSendsAKeysMessagesInTheOrderOfTheirTickets(t *testing.T) {
	t.Parallel()
	const n = 200
	a, ctx := newAccounts(t, waitsAnHour, nil, "a.0"), t.Context()
	earlier := bodiesOf("b", 50) // or one slow call would set the pace by which a turn is near
	a.Send(a.Queue, earlier...)
	a.awaitHandled(earlier...)
	a.Send(a.Queue, bodiesOf("a", n)...)
	a.Await(delivery.Blocked, n-1)
	waiting := a.client.Waiting(a.Queue)
	_, err := waiting.Count(ctx, deadletter.Filter{OrderKey: "a", Limit: n / 2}) // puts the first half behind the rest
	require.NoError(t, err)

	a.mend()
	done(t, n)(waiting.Wake(ctx, everything, deadletter.WaitingOptions{}))
	a.awaitHandled(append(earlier, bodiesOf("a", n)...)...)
	assert.Len(t, a.Outcomes(delivery.Blocked), n-1, "none came ahead of its turn")
	assert.Empty(t, a.Outcomes(delivery.Duplicate))
}

func TestAParkedKeyIsSkippedOneMessageAtATime(t *testing.T) {
	t.Parallel()
	a, ctx := newAccounts(t, retry.Never, nil, "a.0", "a.2", "a.4"), t.Context()
	a.Send(a.Queue, bodiesOf("a", 6)...)
	a.Await(delivery.Parked, 6)
	first := a.key("a")
	require.True(t, first.Parked)

	// The handler is held until all are back. One that came after the next failure would wait, and not be parked.
	skip := func(key deadletter.BlockedKey) (deadletter.Progress, error) {
		a.mu.Lock()
		defer a.mu.Unlock()
		return a.keys.Skip(ctx, key, deadletter.SkipOptions{})
	}
	done(t, 5)(skip(first))
	a.Await(delivery.Parked, 10)
	_, err := a.keys.Skip(ctx, first, deadletter.SkipOptions{})
	require.ErrorIs(t, err, deadletter.ErrKeyMoved)
	done(t, 3)(skip(a.key("a")))
	a.Await(delivery.Parked, 12)

	a.mend()
	done(t, 2)(a.keys.Replay(ctx, "a", deadletter.KeyOptions{}))
	a.awaitHandled("a.1", "a.3", "a.4", "a.5")
	assert.ElementsMatch(t, []string{"a.0", "a.2"}, a.parked())
}

func TestAMessageThatIsPurgedOrSentElsewhereGivesUpItsPlace(t *testing.T) {
	t.Parallel()
	pool, err := pgxpool.New(t.Context(), testenv.PostgresURL(t))
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	table, err := pgtable.New(pool, pgtable.Config{})
	require.NoError(t, err)
	require.NoError(t, table.CreateTable(t.Context()))
	for name, table := range map[string]*pgtable.Table{"DLQ": nil, "table": table} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, ctx := newAccounts(t, retry.Never, table, "a.0"), t.Context()
			a.Send(a.Queue, bodiesOf("a", 6)...)
			a.Await(delivery.Parked, 6)
			require.NoError(t, a.Router.Close())
			require.Eventually(t, func() bool {
				_, _, err := a.keys.List(ctx, 0)
				return errors.Is(err, deadletter.ErrNoOwner)
			}, testpond.Patience, testpond.Tick)

			if table != nil {
				alone, err := deadletter.Open(deadletter.Config{Store: table})
				require.NoError(t, err)
				defer alone.Close()
				_, err = alone.Source(a.Queue).Purge(ctx, everything, deadletter.PurgeOptions{})
				require.ErrorContains(t, err, "takes the broker's URL")
			}
			source := a.client.Source(a.Queue)
			_, err := testenv.Channel(t, a.URL).QueueDeclare("other", true, false, false, false, nil)
			require.NoError(t, err)
			done(t, 1)(source.Purge(ctx, deadletter.Filter{Body: "a.0"}, deadletter.PurgeOptions{}))
			done(t, 1)(source.Replay(ctx, deadletter.Filter{Body: "a.3"}, deadletter.ReplayOptions{To: "other"}))
			assert.NotContains(t, testenv.Take(t, a.URL, "other").Headers, "millpond-ticket")

			a.start()
			require.Eventually(t, func() bool { key, _ := a.keys.Get(ctx, "a"); return key.Behind == 3 }, testpond.Patience, testpond.Tick)
			done(t, 4)(a.keys.Replay(ctx, "a", deadletter.KeyOptions{}))
			a.awaitHandled("a.1", "a.2", "a.4", "a.5")
		})
	}
}

func TestAPurgedWaitingMessageGivesUpItsPlace(t *testing.T) {
	t.Parallel()
	a, ctx := newAccounts(t, waitsAnHour, nil, "a.0"), t.Context()
	a.Send(a.Queue, bodiesOf("a", 3)...)
	a.Await(delivery.Blocked, 2)
	done(t, 1)(a.client.Waiting(a.Queue).Purge(ctx, deadletter.Filter{Error: "frozen"}, deadletter.WaitingOptions{}))
	done(t, 2)(a.keys.Replay(ctx, "a", deadletter.KeyOptions{}))
	a.awaitHandled("a.1", "a.2")
}

func TestAKeyWhoseMessagesWereDeletedByOtherMeansIsSkippedOnlyOnRequest(t *testing.T) {
	t.Parallel()
	a, ctx := newAccounts(t, retry.Never, nil, "a.0"), t.Context()
	a.Send(a.Queue, bodiesOf("a", 20)...)
	a.Await(delivery.Parked, 20)
	_, err := a.keys.Skip(ctx, a.key("a"), deadletter.SkipOptions{Missing: true})
	require.ErrorContains(t, err, "is not missing")
	a.AwaitDepth(a.Queue+".dlq", 20)
	_, err = testenv.Channel(t, a.URL).QueuePurge(a.Queue+".dlq", false)
	require.NoError(t, err)
	a.Send(a.Queue, "a.20", "a.21")
	a.Await(delivery.Parked, 22)

	_, err = a.keys.Replay(ctx, "a", deadletter.KeyOptions{})
	require.ErrorIs(t, err, deadletter.ErrFirstMissing)
	_, err = a.keys.Skip(ctx, a.key("a"), deadletter.SkipOptions{})
	require.ErrorIs(t, err, deadletter.ErrFirstMissing)
	done(t, 2)(a.keys.Skip(ctx, a.key("a"), deadletter.SkipOptions{Missing: true}))
	a.awaitHandled("a.20", "a.21")
}

func TestTicketsSurviveALookAnExportAnImportAndAnEdit(t *testing.T) {
	t.Parallel()
	const n = 40
	a, ctx := newAccounts(t, retry.Never, nil, "a.0"), t.Context()
	a.Send(a.Queue, bodiesOf("a", n)...)
	a.Await(delivery.Parked, n)
	client, err := deadletter.Open(deadletter.Config{URL: a.URL}) // with no management API, a second look makes copies
	require.NoError(t, err)
	defer client.Close()
	source := client.Source(a.Queue)
	for range 2 {
		require.Len(t, list(t, source, deadletter.Filter{OrderKey: "a"}), n)
	}
	var file bytes.Buffer
	done(t, n)(source.Export(ctx, &file, everything, nil))
	require.Contains(t, file.String(), "millpond-renewed")

	a.AwaitDepth(a.Queue+".dlq", n)
	_, err = testenv.Channel(t, a.URL).QueuePurge(a.Queue+".dlq", false)
	require.NoError(t, err)
	lines := slices.Collect(strings.Lines(file.String()))
	rand.New(rand.NewPCG(1, 2)).Shuffle(n, func(i, j int) { lines[i], lines[j] = lines[j], lines[i] })
	done(t, n)(source.Import(ctx, strings.NewReader(strings.Join(lines, "")), deadletter.ImportOptions{}))

	first := list(t, source, deadletter.Filter{Body: "a.0"})[0]
	func() {
		a.mu.Lock() // so that the time which the scrambled rest take to come plays no part
		defer a.mu.Unlock()
		done(t, 1)(source.ReplayEdited(ctx, first, deadletter.Edit{Body: []byte("a.mended")}, deadletter.ReplayOptions{}))
		done(t, n-1)(source.Replay(ctx, everything, deadletter.ReplayOptions{}))
	}()
	a.awaitHandled(append([]string{"a.mended"}, bodiesOf("a", n)[1:]...)...)
}

func TestAQueueThatIsNotOrderedSaysSo(t *testing.T) {
	y := newYard(t)
	client := y.open(deadletter.Config{})
	_, _, err := client.Order(y.queue).List(t.Context(), 0)
	require.ErrorIs(t, err, deadletter.ErrNotOrdered)
	y.declare(y.queue+".order", nil)
	_, _, err = client.Order(y.queue).List(t.Context(), 0)
	require.ErrorIs(t, err, deadletter.ErrNotOrdered, "a work queue has the name of its command queue")
	_, err = client.Order("misspelt").Get(t.Context(), "a")
	require.ErrorContains(t, err, `queue "misspelt"`)
	require.NotErrorIs(t, err, deadletter.ErrNotOrdered)
}

func TestALookLeavesABacklogWhereItsOwnerFindsIt(t *testing.T) {
	t.Parallel()
	const count = 300
	a, ctx := newAccounts(t, waitsAnHour, nil, "a.0"), t.Context()
	a.Send(a.Queue, bodiesOf("a", count)...)
	a.Await(delivery.Blocked, count-1)
	url, backlog := a.config.AMQP.Connection.AmqpURI, topology.Scheme{}.Tier(a.Queue, layout.BacklogDelay(1), 0).Name
	const inBacklog = count - 16
	require.Equal(t, inBacklog, testenv.Depth(t, url, backlog))

	withoutAPI, err := deadletter.Open(deadletter.Config{URL: url})
	require.NoError(t, err)
	defer withoutAPI.Close()
	for _, filter := range []deadletter.Filter{{OrderKey: "a"}, {OrderKey: "a", Limit: 100}} {
		n, err := withoutAPI.Waiting(a.Queue).Count(ctx, filter)
		require.NoError(t, err)
		assert.Equal(t, cmp.Or(filter.Limit, count), n)
		assert.Equal(t, inBacklog, testenv.Depth(t, url, backlog))
	}

	a.mend()
	done(t, count)(a.keys.Replay(ctx, "a", deadletter.KeyOptions{}))
	a.awaitHandled(bodiesOf("a", count)...)
}

func TestAPurgeOfAKeyRunsNoneOfItsBacklog(t *testing.T) {
	t.Parallel()
	const count = 200
	a := newAccounts(t, waitsAnHour, nil, "a.0")
	a.Send(a.Queue, bodiesOf("a", count)...)
	a.Await(delivery.Blocked, count-1)
	done(t, count)(a.client.Waiting(a.Queue).Purge(t.Context(), deadletter.Filter{OrderKey: "a"}, deadletter.WaitingOptions{}))
	a.Send(a.Queue, "a.new")
	a.awaitHandled("a.new")
}
