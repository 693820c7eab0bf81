package millpondtest_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/cancellation"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/millpondtest"
)

const year = 366 * 24 * time.Hour

// reminders is a pond whose handler notes when it is called.
type reminders struct {
	*millpondtest.Pond
	t     *testing.T
	store dedup.CancelStore
	calls []time.Duration
	err   error
}

func (r *reminders) schedule(pub message.Publisher, wait time.Duration) {
	msg := message.NewMessageWithContext(delay.WithContext(r.t.Context(), delay.For(wait)), "id", nil)
	require.NoError(r.t, pub.Publish("q", msg))
}

func (r *reminders) remind(wait time.Duration) { r.schedule(r.Publisher(), wait) }
func (r *reminders) cancel()                   { require.NoError(r.t, r.Cancel(r.t.Context(), "q", "id")) }

type outbox struct {
	message.Publisher
	kept []*message.Message
}

func (o *outbox) Publish(_ string, messages ...*message.Message) error {
	o.kept = append(o.kept, messages[0].Copy())
	return nil
}

func TestWhichDelayedMessagesACancelStops(t *testing.T) {
	const m = time.Minute
	for name, c := range map[string]struct {
		do        func(*reminders)
		calls     string
		cancelled int
	}{
		"the longest delay":  {func(r *reminders) { r.remind(year); r.cancel() }, "[]", 1},
		"a reschedule":       {func(r *reminders) { r.remind(m); r.cancel(); r.remind(2 * m) }, "[2m0s]", 1},
		"two, ever earlier":  {func(r *reminders) { r.remind(3 * m); r.cancel(); r.remind(2 * m); r.cancel(); r.remind(m) }, "[1m0s]", 2},
		"one already called": {func(r *reminders) { r.remind(m); time.Sleep(2 * m); r.cancel(); r.remind(m) }, "[1m0s 3m0s]", 0},
		"a waiting retry":    {func(r *reminders) { r.err = errBoom; r.remind(m); time.Sleep(2 * m); r.cancel() }, "[1m0s]", 1},
		"no delay":           {func(r *reminders) { r.cancel(); send(r.t, r.Pond, "id") }, "[0s]", 0},
		"another topic": {func(r *reminders) {
			r.remind(m)
			require.NoError(r.t, r.Cancel(r.t.Context(), "other", "id"))
		}, "[1m0s]", 0},
		"a canceller whose clock is fast": {func(r *reminders) {
			r.remind(m)
			require.NoError(r.t, r.store.Cancel(r.t.Context(), cancellation.Key("", "q", "id"), time.Now().Add(cancellation.Window+time.Hour)))
			r.remind(2 * m)
			r.cancel()
			r.remind(3 * m)
		}, "[3m0s]", 2},
		"one still in an outbox": {func(r *reminders) {
			box := &outbox{}
			r.schedule(r.KeepDelays(box), m)
			r.cancel()
			r.schedule(r.KeepDelays(box), 2*m)
			require.NoError(r.t, r.Publisher().Publish("q", box.kept...))
		}, "[2m0s]", 1},
	} {
		for _, owner := range []string{"handler", "another handler"} {
			t.Run(name+", with the store of "+owner, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					store, began := dedup.NewMemoryStore(0), time.Now()
					r := &reminders{t: t, store: store.(dedup.CancelStore)}
					r.Pond = start(t, millpond.Config{
						Default:  millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(time.Hour)}},
						Handlers: map[string]millpond.Policy{owner: {Dedup: dedup.Config{Store: store}}},
					}, "q", func(*message.Message) error {
						r.calls = append(r.calls, time.Since(began))
						return r.err
					})
					c.do(r)
					time.Sleep(year + time.Hour)
					require.Equal(t, c.cancelled, count(r.Pond, delivery.Cancelled))
					require.Equal(t, c.calls, fmt.Sprint(r.calls))
				})
			})
		}
	}
}

func TestACancelThatCannotHoldIsAnError(t *testing.T) {
	open := func(store dedup.Store) *millpondtest.Pond {
		return start(t, millpond.Config{Default: millpond.Policy{Dedup: dedup.Config{Store: store}}}, "q", nil)
	}
	for _, store := range []dedup.Store{nil, dedup.None, struct{ dedup.Store }{dedup.NewMemoryStore(0)}} {
		require.ErrorIs(t, open(store).Cancel(t.Context(), "q", "id"), millpond.ErrCannotCancel)
	}
	pond := open(dedup.NewMemoryStore(1))
	require.ErrorContains(t, pond.Cancel(t.Context(), "q", ""), "the ID is empty")
	require.NoError(t, pond.Cancel(t.Context(), "q", "first"))
	require.ErrorContains(t, pond.Cancel(t.Context(), "q", "second"), "the memory store is full")
}
