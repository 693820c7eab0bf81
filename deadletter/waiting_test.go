package deadletter_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

var (
	scheme topology.Scheme
	now    deadletter.WaitingOptions
)

// retries are n copies with the bodies 0 to n-1, due after delay. Every third has timed out.
func retries(queue string, n int, delay time.Duration) []amqp091.Publishing {
	copies := make([]amqp091.Publishing, n)
	for i := range copies {
		failure := fmt.Errorf("order %d: card declined", i)
		if i%3 == 0 {
			failure = errors.New("timeout")
		}
		record := scheduler.WithFailure(delivery.Record{Queue: queue, Retries: 2, Due: time.Now().Add(delay)}, failure)
		d := amqp091.Delivery{RoutingKey: queue, Body: fmt.Append(nil, i), MessageId: fmt.Sprint("m", i), DeliveryMode: amqp091.Persistent}
		copies[i] = wire.Copy(d, record)
	}
	return copies
}

func (y *yard) declarePlan(plan topology.Plan) {
	conn, err := amqp091.Dial(y.url)
	require.NoError(y.t, err)
	defer conn.Close()
	require.NoError(y.t, topology.Declare(conn, plan))
}

func (y *yard) tier(delay time.Duration) string {
	tier := scheme.Tier(y.queue, delay, 0)
	y.declare(tier.Name, tier.Arguments)
	return tier.Name
}

// sharedRoute returns a function that sends down the shared ladder, as format version 1 does with retries.
func (y *yard) sharedRoute(queue string, delay time.Duration) func(...amqp091.Publishing) {
	route, err := layout.Of(scheme).Route(delay, 0, topology.Destination{RoutingKey: queue})
	require.NoError(y.t, err)
	y.declarePlan(topology.Join(layout.Of(scheme).Spine(), topology.Plan{Queues: route.Queues}))
	return func(messages ...amqp091.Publishing) {
		for _, p := range messages {
			p.Headers = maps.Clone(p.Headers)
			maps.Copy(p.Headers, route.Headers)
			confirm, err := y.ch.PublishWithDeferredConfirm(route.Exchange, queue, false, false, p)
			require.NoError(y.t, err)
			require.True(y.t, confirm.Wait())
		}
	}
}

func listWaiting(t *testing.T, w *deadletter.Waiting, filter deadletter.Filter) map[string]deadletter.WaitingMessage {
	t.Helper()
	found := map[string]deadletter.WaitingMessage{}
	for m, err := range w.List(t.Context(), filter) {
		require.NoError(t, err)
		require.NotContains(t, found, m.ID, "listed twice")
		found[m.ID] = m
	}
	return found
}

func TestWokenRetriesRunNowAndKeepTheirCount(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(time.Hour, time.Hour)}}})
	r.Handle(4, func(msg *message.Message) error {
		if string(msg.Payload) == "unlisted" {
			return retry.After(assert.AnError, 61*time.Minute)
		}
		return assert.AnError
	})
	r.Send(r.Queue, "listed", "listed", "unlisted")
	r.Await(delivery.Retried, 3)
	client, err := deadletter.Open(deadletter.Config{URL: r.URL})
	require.NoError(t, err)
	defer client.Close()

	for range 2 { // they fail straight back, and each is woken once
		progress, err := client.Waiting(r.Queue).Wake(t.Context(), everything, now)
		require.NoError(t, err)
		assert.Equal(t, 3, progress.Done)
		r.Await(delivery.Retried, 6)
	}
	for _, parked := range r.Await(delivery.Parked, 3) {
		assert.Equal(t, 2, parked.Retry)
	}
	assert.Empty(t, r.Outcomes(delivery.PutOff))
}

func TestLookingKeepsEveryMessageAndItsDueTime(t *testing.T) {
	y := newYard(t)
	y.publish(y.tier(time.Hour), retries(y.queue, 30, time.Hour)...)
	waiting := y.managed().Waiting(y.queue)
	first := listWaiting(t, waiting, everything)
	require.Len(t, first, 30)
	assert.Len(t, listWaiting(t, waiting, deadletter.Filter{Limit: 3}), 3)
	again := listWaiting(t, waiting, everything)
	require.ElementsMatch(t, slices.Collect(maps.Keys(first)), slices.Collect(maps.Keys(again)))
	for id, m := range again {
		assert.Equal(t, []any{first[id].Due, first[id].Publishing, 2}, []any{m.Due, m.Publishing, m.Retries})
		assert.WithinDuration(t, time.Now().Add(time.Hour), m.Due, 5*time.Minute)
		assert.Zero(t, m.Parked)
	}
	groups, err := waiting.Groups(t.Context(), everything)
	require.NoError(t, err)
	require.Len(t, groups, 2)
	assert.Equal(t, []any{20, "order #: card declined", true}, []any{groups[0].Count, groups[0].Cause, groups[0].First.After(time.Now())})
	assert.Len(t, listWaiting(t, waiting, deadletter.Filter{Cause: groups[1].Key, Until: time.Now()}), 10)
	assert.Zero(t, testenv.Depth(t, y.url, y.queue))
}

// Had a look given them back, the second would send both on early, or put the first behind the other.
func TestLookingMakesNothingEarlyAndHoldsNothingBack(t *testing.T) {
	y := newYard(t)
	testenv.Management(t, http.MethodPut, "policies/"+testenv.VHost(y.url)+"/limit", map[string]any{"pattern": ".*", "definition": map[string]any{"delivery-limit": 1}}, nil)
	tier, soon := y.tier(time.Hour), retries(y.queue, 1, 8*time.Second)
	y.publish(tier, slices.Concat(soon, retries(y.queue, 2, time.Hour)[1:])...)
	arrivals, err := testenv.Channel(t, y.url).Consume(y.queue, "", true, false, false, false, nil)
	require.NoError(t, err)
	waiting := y.managed().Waiting(y.queue)
	for _, limit := range []int{0, 1, 0} {
		listWaiting(t, waiting, deadletter.Filter{Limit: limit})
	}
	for _, err := range waiting.List(t.Context(), everything) { // a reader who is in no hurry
		require.NoError(t, err)
		select {
		case d := <-arrivals:
			assert.Equal(t, "0", string(d.Body))
			assert.False(t, time.Now().Before(delivery.ReadRecord(wire.Lookup(d.Headers)).Due), "early")
		case <-time.After(testpond.Patience):
			t.Error("the message never came")
		}
		break
	}
	assert.Len(t, listWaiting(t, waiting, everything), 1)
}

func TestWakingKeepsAllButTheWait(t *testing.T) {
	y := newYard(t)
	record := delivery.Record{Queue: y.queue, Retries: 4, Due: time.Now().Add(time.Hour)}
	p := wire.Copy(exotic(), scheduler.WithFailure(record, assert.AnError))
	p.Headers["millpond-ticket"] = "7"
	tier := scheme.Tier(y.queue, time.Hour, p.Priority)
	y.declare(tier.Name, tier.Arguments)
	y.publish(tier.Name, p)
	waiting := y.managed().Waiting(y.queue)
	_, err := waiting.Get(t.Context(), "m")
	require.NoError(t, err)
	_, err = waiting.Wake(t.Context(), deadletter.Filter{IDs: []string{"m", "absent"}}, now)
	require.ErrorIs(t, err, deadletter.ErrNotFound)

	d := testenv.Take(t, y.url, y.queue)
	assert.Equal(t, wire.Publishing(exotic()), wire.Publishing(wire.Original(d, y.queue)))
	assert.Equal(t, []any{"7", "4", "shop", nil, ""}, []any{d.Headers["millpond-ticket"], d.Headers["millpond-retries"], d.Headers["millpond-exchange"], d.Headers["x-death"], d.Expiration})
	assert.False(t, delivery.ReadRecord(wire.Lookup(d.Headers)).Due.After(time.Now()))
}

func TestParkAndPurgeTakeOnlyWhatMatches(t *testing.T) {
	y := newYard(t)
	y.publish(y.tier(time.Hour), retries(y.queue, 30, time.Hour)...)
	client := y.managed()
	waiting := client.Waiting(y.queue)
	progress, err := waiting.Park(t.Context(), deadletter.Filter{Error: "timeout"}, now)
	require.NoError(t, err)
	assert.Equal(t, deadletter.Progress{Total: 30, Read: 30, Matched: 10, Done: 10}, progress)
	parked := list(t, client.Source(y.queue), everything)
	require.Len(t, parked, 10)
	assert.Equal(t, []any{"timeout", 2, false}, []any{parked[0].Cause(), parked[0].Retries, parked[0].Parked.IsZero()})

	_, err = waiting.Purge(t.Context(), deadletter.Filter{Limit: 5}, now)
	require.NoError(t, err)
	assert.Len(t, listWaiting(t, waiting, everything), 15)
	assert.Zero(t, testenv.Depth(t, y.url, y.queue))
}

func TestRetriesInTheSharedLadderAreSeenAndWoken(t *testing.T) {
	y := newYard(t)
	const delay, reminders = time.Hour + time.Minute, 12
	y.declare("other", nil)
	toOurs, toOther := y.sharedRoute(y.queue, delay), y.sharedRoute("other", delay)
	ours, others := retries(y.queue, reminders, delay), retries("other", reminders, delay)
	for i := range reminders {
		toOurs(ours[i], wire.Detach(amqp091.Publishing{Body: fmt.Append(nil, i)}, "", y.queue))
		toOther(others[i])
	}
	client := y.managed()
	for range 3 {
		assert.Len(t, listWaiting(t, client.Waiting(y.queue), everything), reminders)
	}
	_, err := client.Waiting(y.queue).Wake(t.Context(), everything, now)
	require.NoError(t, err)
	y.awaitDepth(y.queue, reminders)
	assert.Zero(t, testenv.Depth(t, y.url, "other"))
	left := listWaiting(t, client.Waiting("other"), everything)
	assert.Len(t, left, reminders)
	for _, m := range left {
		assert.Greater(t, time.Until(m.Due), delay-5*time.Minute)
	}

	for i := range reminders { // the delayed publishes are in place and in order, and were read once
		d, _, err := y.ch.Get("millpond.delay.1h", true)
		require.NoError(t, err)
		assert.Equal(t, []any{fmt.Sprint(i), int64(1)}, []any{string(d.Body), d.Headers["x-delivery-count"]})
	}
}

func TestAWakeThatIsCutShortLosesNothing(t *testing.T) {
	const n = 200
	for name, cut := range map[string]func(*deadletter.Client, context.CancelFunc){
		"cancelled":    func(_ *deadletter.Client, cancel context.CancelFunc) { cancel() },
		"disconnected": func(client *deadletter.Client, _ context.CancelFunc) { _ = client.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			y := newYard(t)
			y.publish(y.tier(time.Hour), retries(y.queue, n, time.Hour)...)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			client := y.managed()
			_, err := client.Waiting(y.queue).Wake(ctx, deadletter.Filter{Error: "declined"}, deadletter.WaitingOptions{OnProgress: func(p deadletter.Progress) {
				if p.Done > 20 {
					cut(client, cancel)
				}
			}})
			require.Error(t, err)

			bodies, arrived := map[string]bool{}, 0
			require.Eventually(t, func() bool { // the broker takes a moment to give back what was in hand
				_, err := y.managed().Waiting(y.queue).Wake(t.Context(), everything, now)
				for got := true; got; {
					var d amqp091.Delivery
					if d, got, _ = y.ch.Get(y.queue, true); got {
						bodies[string(d.Body)] = true
						arrived++
					}
				}
				return err == nil && len(bodies) == n
			}, testpond.Patience, testpond.Tick)
			if name == "cancelled" {
				assert.Equal(t, n, arrived)
			}
		})
	}
}

func TestWaitingRefusesWhatItCannotDoSafely(t *testing.T) {
	y := newYard(t)
	client := y.managed()
	_, err := client.Waiting("misspelt").Park(t.Context(), everything, now)
	require.ErrorIs(t, err, topology.ErrMissing)

	y.declare("full", amqp091.Table{"x-queue-type": "classic", "x-max-length": int32(2), "x-overflow": "reject-publish"})
	tier := scheme.Tier("full", time.Hour, 0)
	y.declare(tier.Name, tier.Arguments)
	y.publish(tier.Name, retries("full", 12, time.Hour)...)
	progress, err := client.Waiting("full").Wake(t.Context(), everything, now)
	require.ErrorContains(t, err, "the rest still wait")
	assert.Equal(t, 2, progress.Done)
	assert.Len(t, listWaiting(t, client.Waiting("full"), everything), 10)

	for _, err := range client.Waiting("full").List(t.Context(), deadletter.Filter{Limit: 1}) {
		require.NoError(t, err)
		_, err = y.managed().Waiting("full").Count(t.Context(), everything)
		require.ErrorIs(t, err, deadletter.ErrPartial)
	}

	tier = layout.Of(scheme).ExpiringTier(y.queue, time.Hour, 0)
	y.declare(tier.Name, tier.Arguments)
	y.publish(tier.Name, retries(y.queue, 1, time.Hour)...)
	_, err = client.Waiting(y.queue).Get(t.Context(), "m0")
	require.ErrorContains(t, err, "exclusive or auto-delete")
}
