package layout_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

// walk follows a route through a plan as the broker would, and returns the time spent and the last queue.
func walk(t *testing.T, plan topology.Plan, route layout.Route) (waited time.Duration, last string) {
	takes := func(bindings []topology.Binding, exchange string) bool {
		for _, binding := range bindings {
			for key, value := range binding.Arguments {
				if binding.Source == exchange && route.Headers[key] == value {
					return true
				}
			}
		}
		return false
	}
	for at := route.Exchange; at != ""; {
		var next []string
		for _, exchange := range plan.Exchanges {
			if takes(exchange.Bindings, at) {
				next = append(next, exchange.Name)
			}
		}
		for _, queue := range plan.Queues {
			if takes(queue.Bindings, at) {
				waited += time.Duration(queue.Arguments["x-message-ttl"].(int64)) * time.Millisecond
				next, last = append(next, queue.Arguments["x-dead-letter-exchange"].(string)), queue.Name
			}
		}
		require.Len(t, next, 1, "ways on from %s", at)
		at = next[0]
	}
	return waited, last
}

func TestEveryDelayHasOneWayDownTheLadderThatAddsUpToIt(t *testing.T) {
	var scheme topology.Scheme
	to := topology.Destination{RoutingKey: "orders"}
	plan := topology.Join(layout.Of(scheme).Ladder(0), layout.Of(scheme).Ladder(9), topology.Plan{Queues: []topology.Queue{layout.Of(scheme).Exit(to)}})
	for _, queue := range []string{"orders", "payments"} {
		plan.Queues = slices.Concat(plan.Queues, layout.Of(scheme).Rungs(queue, 0), layout.Of(scheme).Rungs(queue, 9))
	}
	assert.Len(t, layout.Of(scheme).Ladder(0).Queues, 78+1)

	random := rand.New(rand.NewPCG(2, 2))
	delays := []time.Duration{1, layout.Resolution, time.Minute - 1, 24*time.Hour - 1, 20 * time.Hour, layout.MaxDelay - 1, layout.MaxDelay}
	for range 500 {
		delays = append(delays, 1+time.Duration(random.Int64N(int64(layout.MaxDelay)>>random.IntN(32))))
	}
	for i, delay := range delays {
		route, err := layout.Of(scheme).Route(delay, uint8(i%2*9), to)
		require.NoError(t, err)
		waited, last := walk(t, plan, route)
		require.True(t, waited >= delay && waited < delay+layout.Resolution, "%v became %v", delay, waited)
		require.Equal(t, "millpond.delay.to-queue.orders", last)

		own, err := layout.Of(scheme).RetryRoute(delay, uint8(i%2*9), "orders")
		require.NoError(t, err)
		ownWait, ownLast := walk(t, plan, own)
		require.Equal(t, []any{waited, last}, []any{ownWait, ownLast})
		for i, rung := range own.Rungs {
			require.Equal(t, i == 0 || rung >= time.Second, strings.HasSuffix(own.Queues[i].Name, ".for.orders"), own.Queues[i].Name)
		}
	}
	for _, delay := range []time.Duration{0, -1, layout.MaxDelay + 1} {
		_, err := layout.Of(scheme).Route(delay, 0, to)
		assert.ErrorContains(t, err, "out of range")
	}
}

// Queues like these exist in users' brokers, and declaring them in any other way is refused.
func TestTheStoredFormOfTheQueues(t *testing.T) {
	var scheme topology.Scheme
	assert.Equal(t, topology.Queue{Name: "orders.retry.1m30s.p9", Arguments: amqp091.Table{
		"x-queue-type": "quorum", "x-message-ttl": int64(90_000), "x-overflow": "reject-publish",
		"x-dead-letter-strategy": "at-least-once", "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "orders",
	}}, scheme.Tier("orders", 90*time.Second, 9))
	assert.Equal(t, topology.Queue{Name: "orders.dlq", Arguments: amqp091.Table{
		"x-queue-type": "quorum", "x-overflow": "reject-publish", "x-delivery-limit": int64(2147483647),
	}}, scheme.DLQ("orders"))
	assert.Equal(t, "orders.suspects", scheme.Suspects("orders").Name)

	route, err := layout.Of(scheme).Route(2010*time.Millisecond, 0, topology.Destination{Exchange: "events", RoutingKey: "a"})
	require.NoError(t, err)
	assert.Equal(t, "millpond.delay.by-1s", route.Exchange)
	assert.Equal(t, amqp091.Table{
		"millpond-delay-1s": "2s", "millpond-delay-100ms": "0", "millpond-delay-10ms": "10ms",
		"millpond-delay-exit": "millpond.delay.to-exchange.events.3",
	}, route.Headers)
}

func TestLongNamesStayValidAndDistinct(t *testing.T) {
	var scheme topology.Scheme
	long := strings.Repeat("é", 127)
	a, b := scheme.Tier(long+"a", time.Minute, 0).Name, scheme.Tier(long+"b", time.Minute, 0).Name
	assert.NotEqual(t, a, b)
	assert.True(t, len(a) <= queuespec.MaxName && utf8.ValidString(a) && strings.HasSuffix(a, ".retry.1m"), a)
}

func TestABadSchemeIsRefused(t *testing.T) {
	assert.ErrorContains(t, topology.Scheme{TierName: "{queue}.retry"}.Validate(), "needs {queue} and {delay}")
	assert.ErrorContains(t, topology.Scheme{DLQName: "{queue}"}.Validate(), "some text beside it")
	assert.ErrorContains(t, topology.Scheme{Prefix: "amq"}.Validate(), "reserves")
}

func TestVerifyReportsEveryFaultAndCreatesNothing(t *testing.T) {
	url, queue := testenv.AMQPURL(t), testenv.Name(t)
	conn, err := amqp091.Dial(url)
	require.NoError(t, err)
	defer conn.Close()
	var scheme topology.Scheme
	plan := scheme.Plan(queue, nil)
	require.NoError(t, topology.Declare(conn, plan))
	require.NoError(t, topology.Verify(conn, plan))
	require.NoError(t, topology.Declare(conn, topology.Plan{Queues: []topology.Queue{{Name: queue + ".retry.5m"}}}))

	err = topology.Verify(conn, scheme.Plan(queue, []time.Duration{5 * time.Minute, time.Hour}))
	assert.ErrorIs(t, err, topology.ErrDrift)
	assert.ErrorIs(t, err, topology.ErrMissing)
	assert.ErrorContains(t, err, queue+".retry.1h")
	assert.Equal(t, -1, testenv.Depth(t, url, queue+".retry.1h"))
}
