package integration

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

// namesOf lists a vhost's "queues" or "exchanges".
func namesOf(t *testing.T, url, kind string) []string {
	var listed []struct{ Name string }
	testenv.Management(t, "GET", "/"+kind+"/"+testenv.VHost(url)+"?columns=name", nil, &listed)
	names := make([]string, len(listed))
	for i := range listed {
		names[i] = listed[i].Name
	}
	return names
}

// firstDelayedPublish is how long that takes in a new pond.
func firstDelayedPublish(t *testing.T, url, queue string) time.Duration {
	r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableQueueConfig(url)})
	start := time.Now()
	require.NoError(t, r.Publisher().Publish(queue, testpond.Delayed("x", 110*ms)))
	return time.Since(start)
}

// assertNoAgeing gives a busy machine several tries. One that waits for ageing can pass none.
func assertNoAgeing(t *testing.T, try func() time.Duration) {
	t.Helper()
	for range 5 {
		if try() < quorum.SafeAge {
			return
		}
	}
	t.Error("every try waited for a queue to age")
}

func ladderFor(t *testing.T, queue string) topology.Plan {
	var scheme topology.Scheme
	route, err := layout.Of(scheme).Route(110*ms, 0, topology.Destination{RoutingKey: queue})
	require.NoError(t, err)
	return topology.Join(layout.Of(scheme).Spine(), topology.Plan{Queues: route.Queues})
}

func dialFor(t *testing.T, url string) *amqp091.Connection {
	conn, err := amqp091.Dial(url)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestADelayedPublishWaitsOnlyForQueuesThatMayBeNew(t *testing.T) {
	t.Parallel()
	url, queue := testenv.AMQPURL(t), strings.Repeat("é", 127)
	conn := dialFor(t, url)
	require.NoError(t, topology.Declare(conn, ladderFor(t, queue)))
	assert.GreaterOrEqual(t, firstDelayedPublish(t, url, queue), quorum.SafeAge, "someone else's queues, of unknown age")
	assertNoAgeing(t, func() time.Duration { return firstDelayedPublish(t, url, queue) })

	_, err := testenv.Channel(t, url).QueueDelete("millpond.delay.10ms", false, false, false)
	require.NoError(t, err)
	require.NoError(t, topology.Declare(conn, ladderFor(t, queue)))
	assert.GreaterOrEqual(t, firstDelayedPublish(t, url, queue), quorum.SafeAge, "a new queue with an old one's name")
}

func TestALoginThatMayNotDeclareDoesNotWaitForQueuesMadeAheadOfTime(t *testing.T) {
	t.Parallel()
	admin, queue := testenv.AMQPURL(t), testenv.Name(t)
	login, conn := newLogin(t, admin, testenv.Name(t), "^$"), dialFor(t, admin)
	require.NoError(t, topology.Declare(conn, ladderFor(t, queue)))
	assert.GreaterOrEqual(t, firstDelayedPublish(t, login, queue), quorum.SafeAge)

	require.NoError(t, topology.DeclareAndAge(conn, ladderFor(t, queue)))
	assertNoAgeing(t, func() time.Duration { return firstDelayedPublish(t, login, queue) })
}

func TestAMarkIsNeverLeftUnbound(t *testing.T) {
	t.Parallel()
	admin := testenv.AMQPURL(t)
	plan := topology.Plan{Queues: []topology.Queue{topology.Scheme{}.DLQ("orders")}}
	cannotBind := loginWith(t, admin, testenv.Name(t), permissions{Configure: ".*", Write: ".*", Read: "^$"})
	require.NoError(t, topology.DeclareAndAge(dialFor(t, cannotBind), plan))
	assert.NotContains(t, namesOf(t, admin, "exchanges"), "orders.dlq.aged")

	ch := testenv.Channel(t, admin)
	require.NoError(t, ch.ExchangeDeclare("orders.dlq.aged", amqp091.ExchangeFanout, true, true, true, false, nil)) // as a crash leaves it
	require.NoError(t, topology.DeclareAndAge(dialFor(t, admin), plan))
	_, err := ch.QueueDelete("orders.dlq", false, false, false)
	require.NoError(t, err)
	assert.NotContains(t, namesOf(t, admin, "exchanges"), "orders.dlq.aged")
}

func TestANewProcessHoldsNoAckForAnOldTier(t *testing.T) {
	t.Parallel()
	url, queue := testenv.AMQPURL(t), testenv.Name(t)
	firstRetry := func() time.Duration {
		start := time.Now()
		r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableQueueConfig(url), Default: withSteps(time.Hour)})
		defer r.Close()
		r.Queue = queue
		r.Handle(1, failAlways)
		r.Send(queue, "job")
		r.Await(delivery.Retried, 1)
		require.NoError(t, r.Router.Close()) // which waits for the ack
		return time.Since(start)
	}
	assert.GreaterOrEqual(t, firstRetry(), quorum.SafeAge)
	assertNoAgeing(t, firstRetry)
}

func TestDelayedPublishesDeclareOnlyTheQueuesThatTheyPassThrough(t *testing.T) {
	t.Parallel()
	config := amqp.NewDurableQueueConfig(testenv.AMQPURL(t))
	config.Marshaler = amqp.DefaultMarshaler{PostprocessPublishing: func(p amqp091.Publishing) amqp091.Publishing {
		p.Priority = p.Body[0] - '0'
		return p
	}}
	r := testpond.New(t, millpond.Config{AMQP: config})
	want := []string{"millpond.dlq", "millpond.delay.to-queue." + r.Queue, "millpond.delay.5m"}
	var messages []*message.Message
	for priority := range 10 {
		messages = append(messages, testpond.Delayed(strconv.Itoa(priority), 5*time.Minute))
		want = append(want, "millpond.delay.5m.p"+strconv.Itoa(priority))
	}
	require.NoError(t, r.Publisher().Publish(r.Queue, messages...))

	assert.ElementsMatch(t, slices.Delete(want, 3, 4), namesOf(t, r.URL, "queues")) // priority 0 has no suffix
}
