package main

import (
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

func newQueueVHost(t *testing.T) heldVHost {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	r.Queue = "q"
	return heldVHost{Service: r, ch: testenv.Channel(t, r.URL), shell: shell{t: t, flags: []string{"--url", r.URL, "--management-url", testenv.ManagementURL(t)}}}
}

func (v heldVHost) declareQueues(names ...string) {
	for _, name := range names {
		_, err := v.ch.QueueDeclare(name, true, false, false, false, nil)
		require.NoError(v.t, err)
	}
}

func TestAQueueIsPausedResumedAndRetired(t *testing.T) {
	v := newQueueVHost(t)
	v.Handle(1, func(msg *message.Message) error { return retry.After(errors.New("boom"), 10*time.Millisecond) })
	v.Send("q", "job")
	v.Await(delivery.Parked, 1)
	v.expect(0, "topology", "apply", "q", "--shield-only")
	v.expect(0, "topology", "apply", "q.order.created", "--backoff", "1s")
	v.declareQueues("q.order", "q.order.waiting", "q.order.created", "q.orders")

	out := v.expect(exitFailed, "topology", "remove", "q", "--yes")
	assert.Contains(t, out, `"q" has consumers; "q.dlq" holds 1 message`)
	assert.Equal(t, "Queue q is paused.\n", v.expect(0, "pause", "q"))
	require.EventuallyWithT(t, func(t *assert.CollectT) { // the count is unknown while the statistics still list a consumer
		assert.Regexp(t, `\nq +0 +\d \(paused\)`, v.expect(0, "status", "q"))
	}, testpond.Patience, 250*time.Millisecond)
	assert.JSONEq(t, `{"queue":"q","paused":false}`, v.expect(0, "resume", "q", "--json"))
	assert.NotContains(t, v.expect(0, "status", "q"), "paused")
	assert.Contains(t, v.expect(exitNotFound, "pause", "q", "misspelt"), "Queue q is paused.")

	require.NoError(t, v.Close())
	v.expect(0, "dlq", "purge", "q", "--all", "--yes")
	assert.Contains(t, v.expect(exitFailed, "topology", "remove", "q", "--yes"), "is paused")
	_, err := v.ch.QueueDelete("q", false, false, false)
	require.NoError(t, err)
	assert.Contains(t, v.expect(exitUsage, "topology", "remove", "q"), "Remove 13 queues and 3 shields?")
	assert.Contains(t, v.expect(0, "topology", "remove", "q", "--yes"), "Removed 13 queues and 3 shields.")

	assert.ElementsMatch(t, []string{
		"millpond.dlq", "millpond.pauses", "q.orders", "q.order.created", "q.order.created.dlq",
		"q.order.created.retry.1s", "q.order.created.retry.10s", "q.order.created.suspects", "q.order.created.suspects.crashes",
	}, v.names("queues"))
	assert.Empty(t, v.names("policies"))
	v.expect(exitNotFound, "topology", "remove", "q", "--yes")
}

func TestAMessageThatHasJustBeenHeldKeepsItsQueues(t *testing.T) {
	v := newQueueVHost(t)
	v.expect(0, "topology", "apply", "gone", "--backoff", "10ms")
	require.NoError(t, v.ch.Publish("", "gone.retry.10ms", false, false, amqp091.Publishing{Body: []byte("job")}))
	before := v.names("queues")
	v.AwaitDepth("gone.retry.10ms", 0)
	assert.Regexp(t, `"gone.retry.10ms" (holds 1 message|has just)`, v.expect(exitFailed, "topology", "remove", "gone", "--yes"))
	assert.ElementsMatch(t, before, v.names("queues"))
}

func TestPruningRemovesOnlyTheEmptyTiersThatNoPolicyLists(t *testing.T) {
	v := newQueueVHost(t)
	v.Handle(1, func(*message.Message) error { return nil })
	v.expect(0, "topology", "apply", "q", "--backoff", "5m,7m")
	require.NoError(t, v.ch.Publish("", "q.retry.7m", false, false, amqp091.Publishing{Body: []byte("job")}))
	v.AwaitDepth("q.retry.7m", 1)
	v.expect(exitUsage, "topology", "remove", "q", "--backoff", "1m", "--yes")
	assert.Contains(t, v.expect(exitFailed, "topology", "remove", "q", "--prune", "--dry-run"), "queue q.retry.5m\n1 queue and 0 shields would")

	out := v.expect(exitFailed, "topology", "remove", "q", "--prune", "--backoff", "1m,10m", "--yes", "--json")
	assert.Contains(t, out, `{"queues":["q.retry.5m","q.retry.1h"],"policies":[],"refused":{"q.retry.7m":"holds 1 message"}}`)
	assert.ElementsMatch(t, []string{
		"q", "q.retry.1s", "q.retry.10s", "q.retry.1m", "q.retry.7m", "q.retry.10m", "q.suspects", "q.suspects.crashes", "q.dlq", "millpond.pauses",
	}, v.names("queues"))
}
