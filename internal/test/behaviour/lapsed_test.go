package behaviour

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
)

// frozenInbox stops once, between the start of its transaction and the handler.
type frozenInbox struct {
	dedup.Inbox
	freeze func()
}

func (in frozenInbox) Once(ctx context.Context, _ string, _ time.Duration, handle func(context.Context) ([]*message.Message, error)) ([]*message.Message, error) {
	in.freeze()
	return handle(ctx)
}

type unreachableStore struct {
	order.Store
	down *atomic.Bool
}

func (s unreachableStore) Lease(ctx context.Context, queue, owner string, ttl time.Duration) (string, bool, error) {
	if s.down.Load() {
		return "", false, errors.New("unreachable")
	}
	return s.Store.Lease(ctx, queue, owner, ttl)
}

func TestAnOwnerThatFrozeInDedupStartsNoCallOnWaking(t *testing.T) {
	t.Parallel()
	url, store := testenv.AMQPURL(t), order.NewMemoryStore()
	proxy := testenv.NewProxy(t, url)
	var handled list[string]
	start := func(url string, store order.Store, inbox dedup.Inbox) *testpond.Service {
		r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(url, "classic"), Default: millpond.Policy{
			Dedup: dedup.Config{Inbox: inbox},
			Order: order.Config{Store: store, Key: order.ByRoutingKey},
		}})
		r.Queue = "orders"
		r.Handle(1, func(msg *message.Message) error { handled.add(string(msg.Payload)); return nil })
		return r
	}
	var frozen atomic.Bool
	wake := make(chan struct{})
	first := start(proxy.URL(), unreachableStore{store, &frozen}, frozenInbox{freeze: sync.OnceFunc(func() { frozen.Store(true); <-wake })})
	first.Send("orders", "1", "2")
	require.Eventually(t, frozen.Load, testpond.Patience, testpond.Tick)
	proxy.Refuse()
	proxy.Cut()
	start(url, store, nil).Await(delivery.Handled, 2)
	close(wake)
	require.NoError(t, first.Router.Close())
	require.Equal(t, []string{"1", "2"}, handled.all())
}
