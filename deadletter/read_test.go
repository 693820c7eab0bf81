package deadletter_test

import (
	"context"
	"slices"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

func TestListing25TimesLeavesTheSameMessages(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ management, policy bool }{
		"AMQP alone": {}, "management": {management: true},
		"AMQP alone under a policy's limit": {policy: true}, "management under a policy's limit": {true, true},
	} {
		t.Run(name, func(t *testing.T) {
			y := newYard(t)
			if c.policy {
				y.setPolicy(map[string]any{"delivery-limit": 2})
			}
			y.park(20)
			y.publish(y.dlq, y.parked(exotic(), "billing", "odd"))
			source := y.source()
			if c.management {
				source = y.managed().Source(y.queue)
			}
			first := ids(list(t, source, everything))
			require.Len(t, first, 21)
			for range 25 {
				require.Len(t, list(t, source, deadletter.Filter{Limit: 3}), 3)
				require.ElementsMatch(t, first, ids(list(t, source, everything)))
			}
			y.awaitDepth(y.dlq, 21)
		})
	}
}

func TestAQueueThatTheBrokerFilledSurvivesItsDefaultDeliveryLimit(t *testing.T) {
	y := newYard(t)
	dead, work := y.queue+".dead", y.queue+".work"
	y.declare(dead, amqp091.Table{"x-queue-type": "quorum"})
	y.declare(work, amqp091.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
	y.publish(work, amqp091.Publishing{Body: []byte("rejected"), Headers: amqp091.Table{"n": int32(1)}})
	d, ok, err := y.ch.Get(work, false)
	require.True(t, ok, err)
	require.NoError(t, d.Reject(false))
	y.awaitDepth(dead, 1)

	first := list(t, y.managed().Foreign(dead), everything)[0]
	assert.Equal(t, "dead-lettered by the broker: rejected", first.Reason)
	for _, client := range []*deadletter.Client{y.managed(), y.open(deadletter.Config{})} {
		for range 25 {
			again := list(t, client.Foreign(dead), everything)
			require.Equal(t, []string{first.ID}, ids(again))
			require.Equal(t, []string{work, work}, []string{again[0].Queue, again[0].RoutingKey})
		}
	}

	_, err = y.managed().Foreign(dead).Replay(t.Context(), everything, deadletter.ReplayOptions{})
	require.NoError(t, err)
	back := testenv.Take(t, y.url, work)
	assert.NotContains(t, back.Headers, "x-death")
	assert.Equal(t, amqp091.Table{"n": int32(1)}, wire.Original(back, work).Headers)
}

func TestGroupsAndFiltersPastTheCapOnUnackedDeliveries(t *testing.T) {
	y := newYard(t)
	y.park(3000)
	source := y.managed().Source(y.queue)
	groups, err := source.Groups(t.Context(), everything)
	require.NoError(t, err)
	require.Len(t, groups, 2)
	assert.Equal(t, []any{2000, "billing", "order #: card declined"}, []any{groups[0].Count, groups[0].Handler, groups[0].Cause})
	assert.Equal(t, "dial #:#: Timeout after #", groups[1].Cause)

	purged, err := source.Purge(t.Context(), deadletter.Filter{Cause: groups[0].Key}, deadletter.PurgeOptions{})
	require.NoError(t, err)
	assert.Equal(t, deadletter.Progress{Total: 3000, Read: 3000, Matched: 2000, Done: 2000}, purged)

	for _, c := range []struct {
		filter deadletter.Filter
		want   int
	}{
		{everything, 1000},
		{deadletter.Filter{Handler: "billing"}, 0},
		{deadletter.Filter{Error: "timeout AFTER 3ms"}, 1},
		{deadletter.Filter{IDs: []string{"m3", groups[1].SampleID}}, 2},
		{deadletter.Filter{Since: groups[1].First, Limit: 999}, 999},
		{deadletter.Filter{Until: groups[1].First}, 0},
	} {
		n, err := source.Count(t.Context(), c.filter)
		require.NoError(t, err)
		assert.Equal(t, c.want, n, "%+v", c.filter)
	}
}

func TestAShortLookReadsLittle(t *testing.T) {
	y := newYard(t)
	y.park(200)
	source := y.managed().Source(y.queue)
	m, err := source.Get(t.Context(), "m2")
	require.NoError(t, err)
	assert.Equal(t, "2", string(m.Body))
	progress, err := source.Purge(t.Context(), deadletter.Filter{IDs: []string{m.ID}}, deadletter.PurgeOptions{})
	require.NoError(t, err)
	assert.Equal(t, 1, progress.Done)
	assert.Less(t, progress.Read, 20)
	_, err = source.Get(t.Context(), m.ID)
	assert.ErrorIs(t, err, deadletter.ErrNotFound)
}

func TestReadersAtOnceAreRightOrAreTold(t *testing.T) {
	y := newYard(t)
	y.park(300)
	var readers errgroup.Group
	shared := y.managed().Source(y.queue)
	for _, source := range []*deadletter.Source{shared, shared, y.managed().Source(y.queue)} {
		readers.Go(func() error {
			if n, err := source.Count(t.Context(), deadletter.Filter{Handler: "shipping"}); err != nil {
				assert.ErrorIs(t, err, deadletter.ErrPartial)
			} else {
				assert.Equal(t, 100, n)
			}
			return nil
		})
	}
	require.NoError(t, readers.Wait())

	for _, err := range shared.List(t.Context(), everything) {
		require.NoError(t, err)
		_, err = y.managed().Source(y.queue).Groups(t.Context(), everything)
		assert.ErrorIs(t, err, deadletter.ErrPartial)
		break
	}
	y.awaitDepth(y.dlq, 300)
}

func TestACancelledLookLeavesEveryMessageOnce(t *testing.T) {
	y := newYard(t)
	y.park(100)
	source := y.source()
	for range 4 {
		ctx, cancel := context.WithCancel(t.Context())
		var last error
		for _, last = range source.List(ctx, everything) {
			cancel()
		}
		cancel()
		require.ErrorIs(t, last, context.Canceled)
	}
	left := ids(list(t, source, everything))
	assert.Len(t, left, 100)
	assert.Len(t, slices.Compact(slices.Sorted(slices.Values(left))), 100)
}

func TestAMissingDLQIsNotAnEmptyOne(t *testing.T) {
	y := newYard(t)
	assert.Empty(t, list(t, y.source(), everything))
	_, err := y.managed().Source("absent").Groups(t.Context(), everything)
	assert.ErrorIs(t, err, topology.ErrMissing)
}

func TestCausesFallTogether(t *testing.T) {
	for reason, want := range map[string]string{
		"order 550e8400-e29b-41d4-a716-446655440000 not found": "order # not found",
		"no user ann@example.com (attempt 3)":                  "no user # (attempt #)",
		"panic: index 7\n\ngoroutine 1":                        "panic: index #",
		"zamówienie „A17” odrzucone":                           "zamówienie „#” odrzucone",
	} {
		assert.Equal(t, want, deadletter.Message{Reason: reason, Parked: time.Now()}.Cause())
	}
}

func TestAMixedPriorityDLQIsListedOnceEach(t *testing.T) {
	y := newYard(t)
	var messages []amqp091.Publishing
	for i := range 120 { // mostly high, so that copies come up among the originals
		d := amqp091.Delivery{Body: []byte{byte(i)}, Priority: uint8(min(i%10, 1) * 9)}
		messages = append(messages, y.parked(d, "billing", "odd"))
	}
	y.publish(y.dlq, messages...)
	source := y.source()
	list(t, source, deadletter.Filter{Limit: 5}) // the next look renews these, while the rest have yet to come
	listed := ids(list(t, source, everything))
	assert.Len(t, listed, 120)
	assert.Equal(t, 120, len(slices.Compact(slices.Sorted(slices.Values(listed)))), "distinct messages")
}

func TestAQueueNeverSeemsFreeWhileMessagesAreHeld(t *testing.T) {
	y := newYard(t)
	const n = 1500
	classic := y.queue + ".classic"
	y.declare(classic, nil)
	y.publish(classic, make([]amqp091.Publishing, n)...)
	source := y.open(deadletter.Config{}).Foreign(classic)
	done := make(chan error, 1)
	go func() {
		_, err := source.Groups(t.Context(), everything)
		done <- err
	}()
	for len(done) == 0 {
		q, err := y.ch.QueueDeclarePassive(classic, true, false, false, false, nil)
		require.NoError(t, err)
		require.False(t, q.Consumers == 0 && q.Messages < n, "no consumer, and only %d messages", q.Messages)
	}
	require.NoError(t, <-done)
}

func TestAnIDThatMatchesNothingIsNamed(t *testing.T) {
	y := newYard(t)
	y.park(2)
	y.park(1) // m0 again
	n, err := y.source().Count(t.Context(), deadletter.Filter{IDs: []string{"m0", "absent"}})
	assert.Equal(t, 2, n)
	assert.ErrorIs(t, err, deadletter.ErrNotFound)
	assert.ErrorContains(t, err, `["absent"]`)
}
