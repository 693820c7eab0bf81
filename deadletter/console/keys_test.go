package console_test

import (
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/deadletter/console/internal/scene"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestABlockedKeyIsListedSkippedOnceAndReplayed(t *testing.T) {
	t.Parallel()
	const key = " <b>a&b "
	s := scene.New(t, "plain")
	r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(s.URL, "classic"), Default: millpond.Policy{
		Retry: retry.Config{Backoff: retry.Never},
		Order: order.Config{Store: order.NewMemoryStore(), Key: order.ByFunc(func(*message.Message) string { return key })},
	}})
	r.Queue = "ledger"
	var mended atomic.Bool
	handled := make(chan string, 3)
	r.Handle(1, func(msg *message.Message) error {
		if strings.HasPrefix(string(msg.Payload), "bad") && !mended.Load() {
			return errors.New("frozen account")
		}
		handled <- string(msg.Payload)
		return nil
	})
	r.Send("ledger", "bad 1", "bad 2", "good")
	r.Await(delivery.Parked, 3)
	root := s.Serve(console.Config{})
	await(t, root+"?queue=plain&view=keys", "is not ordered")

	keys := root + linkTo(t, await(t, root+"?queue=ledger", "Blocked keys"), "keys")
	page := await(t, keys, "&lt;b&gt;a&amp;b", "frozen account", "1 key,")
	skip, replay := linkTo(t, page, "skip-key"), root+linkTo(t, page, "replay-key")
	list := await(t, root+strings.TrimSuffix(skip, "&view=skip-key"), "Order key", "3 messages,")
	await(t, root+linkTo(t, list, "message"), "Key ")

	form := formOf(await(t, root+skip, "Skip the key's first message?", "2 messages"))
	response, _ := send(t, request(t, http.MethodPost, s.Serve(console.Config{ReadOnly: true})+skip, form.Encode()))
	assert.Equal(t, http.StatusForbidden, response.StatusCode)
	await(t, submit(t, root+skip, form), "Skipped the key's first message", "2 messages replayed or woken")
	r.Await(delivery.Parked, 4)
	await(t, submit(t, s.Serve(console.Config{})+skip, form), "nothing was skipped")

	mended.Store(true)
	await(t, submit(t, replay, formOf(await(t, replay, "Replay the key?"))), "Replayed the key")
	r.Await(delivery.Handled, 2)
	assert.Equal(t, []string{"bad 2", "good"}, []string{<-handled, <-handled})
	await(t, keys, "No key is blocked")
}
