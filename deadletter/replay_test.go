package deadletter_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
	"github.com/millpond-go/millpond/topology"
)

func TestReplayedAndShovelledMessagesGetAFreshBudget(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(10 * time.Millisecond)}}})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error { calls.Add(msg); return errors.New("broken") })
	r.Send(r.Queue, "a")
	r.Await(delivery.Parked, 1)
	client, err := deadletter.Open(deadletter.Config{URL: r.URL})
	require.NoError(t, err)
	defer client.Close()

	m := list(t, client.Source(r.Queue), everything)[0]
	assert.Equal(t, []any{"handler", 1, 2}, []any{m.Handler, m.Retries, len(m.History)})
	progress, err := client.Source(r.Queue).Replay(t.Context(), everything, deadletter.ReplayOptions{})
	require.NoError(t, err)
	assert.Equal(t, 1, progress.Done)
	r.Await(delivery.Parked, 2)
	assert.Len(t, calls.Of("a"), 4)
	assert.True(t, r.Outcomes(delivery.Retried)[1].Replayed)

	shovelled := wire.Publishing(testenv.Take(t, r.URL, r.Queue+".dlq"))
	require.NoError(t, testenv.Channel(t, r.URL).Publish("", r.Queue, false, false, shovelled))
	r.Await(delivery.Parked, 3)
	assert.Len(t, calls.Of("a"), 6)
}

func TestAReplayEndsThoughItsMessagesFailStraightBack(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Never}}})
	var calls testpond.Calls
	r.Handle(16, func(msg *message.Message) error { calls.Add(msg); return errors.New("broken") })
	ch := testenv.Channel(t, r.URL)
	const n = 100
	for i := range n { // those with a priority come back ahead of the others
		require.NoError(t, ch.Publish("", r.Queue, false, false, amqp091.Publishing{Body: []byte(strconv.Itoa(i)), Priority: uint8(i % 10 / 9 * 9)}))
	}
	r.Await(delivery.Parked, n)
	client, err := deadletter.Open(deadletter.Config{URL: r.URL})
	require.NoError(t, err)
	defer client.Close()

	progress, err := client.Source(r.Queue).Replay(t.Context(), everything, deadletter.ReplayOptions{
		OnProgress: func(p deadletter.Progress) { r.Await(delivery.Parked, n+p.Done) },
	})
	require.NoError(t, err)
	assert.Equal(t, n, progress.Done)
	r.AwaitDepth(r.Queue+".dlq", n)
	for i := range n {
		assert.Len(t, calls.Of(strconv.Itoa(i)), 2)
	}
}

func TestAReplayThatIsCutOffHalfwayMissesNone(t *testing.T) {
	y := newYard(t)
	y.park(1000)
	proxy := testenv.NewProxy(t, y.url)
	_, err := y.open(deadletter.Config{URL: proxy.URL()}).Source(y.queue).Replay(t.Context(), everything, deadletter.ReplayOptions{
		OnProgress: func(p deadletter.Progress) {
			if p.Done > 400 {
				proxy.Cut()
			}
		},
	})
	require.Error(t, err)
	_, err = y.source().Replay(t.Context(), everything, deadletter.ReplayOptions{})
	require.NoError(t, err)

	y.awaitDepth(y.dlq, 0)
	bodies := map[string]bool{}
	for _, m := range list(t, y.managed().Foreign(y.queue), everything) {
		bodies[string(m.Body)] = true
	}
	assert.Len(t, bodies, 1000)
}

func TestACancelledReplayNeitherLosesNorRepeats(t *testing.T) {
	y := newYard(t)
	y.park(500)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	began := time.Now()
	progress, err := y.source().Replay(ctx, everything, deadletter.ReplayOptions{Rate: 200, OnProgress: func(p deadletter.Progress) {
		if p.Done > 50 {
			cancel()
		}
	}})
	require.ErrorIs(t, err, context.Canceled)
	assert.LessOrEqual(t, float64(progress.Done), 10+200*time.Since(began).Seconds(), "the rate and one burst")
	y.awaitDepth(y.queue, progress.Done)
	y.awaitDepth(y.dlq, 500-progress.Done)
}

func TestAReplayThatCannotSendRemovesNothing(t *testing.T) {
	y := newYard(t)
	y.park(10)
	full := y.queue + ".full"
	y.declare(full, amqp091.Table{"x-max-length": int32(4), "x-overflow": "reject-publish"})

	progress, err := y.source().Replay(t.Context(), everything, deadletter.ReplayOptions{DryRun: true})
	require.NoError(t, err)
	assert.Equal(t, deadletter.Progress{Total: 10, Read: 10, Matched: 10}, progress)
	_, err = y.source().Replay(t.Context(), everything, deadletter.ReplayOptions{To: "absent"})
	assert.ErrorIs(t, err, topology.ErrMissing)
	progress, err = y.source().Replay(t.Context(), everything, deadletter.ReplayOptions{To: full})
	assert.ErrorContains(t, err, "full or unavailable")
	assert.Equal(t, 4, progress.Done)
	y.awaitDepth(y.dlq, 6)
	y.awaitDepth(y.queue, 0)
}

func TestAStockPoisonQueueIsReplayedByTopic(t *testing.T) {
	y := newYard(t)
	poison := y.queue + ".poison"
	y.declare(poison, nil)
	for _, topic := range []string{"gone", y.queue} {
		y.publish(poison, amqp091.Publishing{Body: []byte(topic), Headers: amqp091.Table{
			middleware.ReasonForPoisonedKey: "broken", middleware.PoisonedTopicKey: topic, middleware.PoisonedHandlerKey: "billing", "own": "x",
		}})
	}
	source := y.open(deadletter.Config{}).Foreign(poison)
	progress, err := source.Replay(t.Context(), deadletter.Filter{Handler: "billing", Error: "broken"}, deadletter.ReplayOptions{})
	assert.ErrorIs(t, err, rabbitmq.ErrUnroutable)
	assert.Equal(t, 1, progress.Done)
	assert.Equal(t, amqp091.Table{"own": "x"}, wire.Original(testenv.Take(t, y.url, y.queue), y.queue).Headers)
	assert.Equal(t, "gone", list(t, source, everything)[0].Queue)
}

func TestTheCatchAllIsReplayedToEachDestination(t *testing.T) {
	y := newYard(t)
	conn, err := amqp091.Dial(y.url)
	require.NoError(t, err)
	defer conn.Close()
	scheme := topology.Scheme{Prefix: y.queue + "x"}
	route, err := layout.Of(scheme).Route(layout.Resolution, 0, topology.Destination{Exchange: "amq.direct", RoutingKey: y.queue})
	require.NoError(t, err)
	require.NoError(t, topology.Declare(conn, topology.Join(layout.Of(scheme).Spine(), topology.Plan{Queues: route.Queues[:1]}))) // no exit
	require.NoError(t, y.ch.QueueBind(y.queue, y.queue, "amq.direct", false, nil))
	delayed := wire.Detach(amqp091.Publishing{Body: []byte("due"), Headers: route.Headers}, "amq.direct", y.queue)
	require.NoError(t, y.ch.Publish(route.Exchange, y.queue, false, false, delayed))
	y.publish(scheme.CatchAll().Name, wire.Copy(amqp091.Delivery{Body: []byte("stray")}, delivery.Record{Reason: "unadapted", Parked: time.Now()}))
	y.awaitDepth(scheme.CatchAll().Name, 2)

	client := y.open(deadletter.Config{Scheme: scheme})
	source := client.Source(client.CatchAll())
	_, err = source.Replay(t.Context(), everything, deadletter.ReplayOptions{})
	assert.ErrorContains(t, err, "names no queue")
	due := testenv.Take(t, y.url, y.queue)
	assert.Equal(t, []string{"due", "amq.direct"}, []string{string(due.Body), due.Exchange})

	_, err = source.Replay(t.Context(), everything, deadletter.ReplayOptions{To: y.queue})
	require.NoError(t, err)
	assert.Equal(t, "stray", string(testenv.Take(t, y.url, y.queue).Body))
}

func TestAConfirmedJobTakesNothingParkedAfterTheCount(t *testing.T) {
	y := newYard(t)
	y.park(2)
	y.publish(y.dlq, amqp091.Publishing{Body: []byte("no parking time")})
	asOf := time.Now()
	late := delivery.Record{Queue: y.queue, Reason: "late", Parked: asOf.Add(time.Millisecond)}
	y.publish(y.dlq, wire.Copy(amqp091.Delivery{}, late))
	source := y.source()
	for _, c := range []struct{ count, want int }{{0, 0}, {1, 1}, {3, 2}} {
		progress, err := source.Purge(t.Context(), everything.Confirmed(c.count, asOf), deadletter.PurgeOptions{})
		require.NoError(t, err)
		assert.Equal(t, c.want, progress.Done)
	}
	assert.Equal(t, "late", list(t, source, everything)[0].Reason)
}

func TestTheRateLimitsMatchesAPageAndNotMessagesRead(t *testing.T) {
	y := newYard(t)
	y.park(600)
	source := y.source()
	var pages []deadletter.Progress
	options := deadletter.ReplayOptions{Rate: 1, OnProgress: func(p deadletter.Progress) { pages = append(pages, p) }}
	progress, err := source.Replay(t.Context(), deadletter.Filter{IDs: []string{"m590", "m591"}}, options)
	require.NoError(t, err)
	assert.Equal(t, deadletter.Progress{Total: 600, Read: 600, Matched: 2, Done: 2}, progress)
	assert.Less(t, len(pages), 20)
	assert.True(t, slices.ContainsFunc(pages, func(p deadletter.Progress) bool { return p.Done == 1 }), "each second's work is settled apart")
	y.awaitDepth(y.dlq, 598)
}
