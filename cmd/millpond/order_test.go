package main

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestBlockedKeysFromStatusToSkipAndReplay(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(testenv.AMQPURL(t), "classic"), Default: millpond.Policy{
		Retry: retry.Config{Backoff: retry.Never},
		Order: order.Config{Store: order.NewMemoryStore(), Key: order.ByFunc(func(msg *message.Message) string { return string(msg.Payload[:1]) })},
	}})
	sh, queue := shell{t: t, flags: []string{"--url", r.URL}}, r.Queue
	sh.expect(exitNotFound, "order", "list", queue)
	assert.NoError(t, r.Subscriber(millpond.SubscriberConfig{}).SubscribeInitialize(queue))
	assert.Contains(t, sh.expect(exitFailed, "order", "list", queue), "is not ordered")
	assert.NotContains(t, sh.expect(0, "topology", "plan", queue), queue+".order")
	assert.Contains(t, sh.expect(0, "topology", "export", queue, "--order"), queue+".order")

	var mended atomic.Bool
	r.Handle(1, func(msg *message.Message) error {
		if strings.HasSuffix(string(msg.Payload), "0") && !mended.Load() {
			return errors.New("frozen \x1b[2J")
		}
		return nil
	})
	r.Send(queue, "a0", "a1", "a2", "A0", "A1")
	r.Await(delivery.Parked, 5)
	assert.Regexp(t, `BLOCKED KEYS.*\n`+queue+` +2 +20`, sh.expect(0, "status", queue))
	assert.Contains(t, sh.expect(0, "status", queue, "--json", "--management-url", testenv.ManagementURL(t)), `"blocked_keys":2`)
	assert.Regexp(t, `\na +20.* 2 +parked +frozen \\x1b\[2J\nA +20.* 1 +parked`, sh.expect(0, "order", "list", queue))
	assert.Contains(t, sh.expect(0, "order", "list", queue, "--limit", "1"), "the oldest 1 of 2")
	assert.Contains(t, sh.expect(0, "order", "list", queue, "A", "--json"), `"behind":1`)
	assert.Equal(t, 2, strings.Count(sh.expect(0, "dlq", "list", queue, "--order-key", "A"), "[key "))
	id := strings.Fields(strings.Split(sh.expect(0, "dlq", "list", queue, "--order-key", "A"), "\n")[1])[0]
	assert.Regexp(t, `Order key +A\n`, sh.expect(0, "dlq", "show", queue, id))

	sh.expect(exitUsage, "order", "skip", queue, "", "--yes")
	assert.Contains(t, sh.expect(exitFailed, "order", "skip", queue, "b", "--yes"), "is not blocked")
	assert.Contains(t, sh.expect(exitUsage, "order", "skip", queue, "a"), "run 2 messages without it? There is no terminal")
	assert.Contains(t, sh.expect(0, "order", "skip", queue, "a", "--dry-run", "--yes"), "Not done")
	assert.Empty(t, r.Outcomes(delivery.Handled))
	sh.person = func() string { return "y" }
	assert.Contains(t, sh.expect(0, "order", "skip", queue, "a"), "2 messages sent on")
	r.Await(delivery.Handled, 2)
	mended.Store(true)
	assert.Equal(t, "2 messages replayed or woken.\n", sh.expect(0, "order", "replay", queue, "A", "--yes"))
	r.Await(delivery.Handled, 4)
	assert.Equal(t, "No key is blocked.\n", sh.expect(0, "order", "list", queue))
}
