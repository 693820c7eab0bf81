package dedup_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Sleeps here are on synctest's clock, which also fails a test that leaves a goroutine.

var order = newMessage("id", "order")

func TestAKeyIsRememberedForTheWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorker(t, dedup.Config{Store: dedup.NewMemoryStore(0)}, succeed)
		require.Equal(t, delivery.Handled, w.deliver(order).Kind)
		time.Sleep(time.Hour - time.Second)
		require.Equal(t, delivery.Duplicate, w.deliver(order).Kind)
		time.Sleep(time.Second)
		require.Equal(t, delivery.Handled, w.deliver(order).Kind)
	})
}

func TestEveryKindOfFailureReleasesTheKey(t *testing.T) {
	for name, handler := range map[string]message.HandlerFunc{
		"error":       func(*message.Message) ([]*message.Message, error) { return nil, errBroken },
		"panic":       func(*message.Message) ([]*message.Message, error) { panic(errBroken) },
		"nack":        func(msg *message.Message) ([]*message.Message, error) { msg.Nack(); return nil, nil },
		"unpublished": succeed,
	} {
		t.Run(name, func(t *testing.T) {
			config := dedup.Config{Store: dedup.NewMemoryStore(0)}
			failing := newWorker(t, config, handler)
			failing.publishWith = func([]*message.Message) error { return errBroken }
			require.Equal(t, delivery.Retried, failing.deliver(order).Kind)
			require.Equal(t, delivery.Handled, newWorker(t, config, succeed).deliver(order).Kind)
		})
	}
}

func TestAClaimIsHeldThroughALongHandlerAndASlowPublish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := dedup.Config{Store: dedup.NewMemoryStore(0)}
		rival := newWorker(t, config, succeed)
		w := newWorker(t, config, func(msg *message.Message) ([]*message.Message, error) {
			time.Sleep(8 * time.Hour)
			require.ErrorIs(t, rival.deliver(order).Err, dedup.ErrInFlight)
			return nil, msg.Context().Err()
		})
		w.publishWith = func([]*message.Message) error {
			time.Sleep(time.Hour)
			require.Equal(t, delivery.PutOff, rival.deliver(order).Kind)
			return nil
		}
		require.Equal(t, delivery.Handled, w.deliver(order).Kind)
		require.Equal(t, delivery.Duplicate, rival.deliver(order).Kind)
	})
}

func TestAHandlerIsCancelledBeforeALeaseThatCannotBeRenewedEnds(t *testing.T) {
	for _, stall := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			store := newFlakyStore()
			outcome := newWorker(t, dedup.Config{Store: store}, func(msg *message.Message) ([]*message.Message, error) {
				store.down.Store(true)
				store.stalled.Store(stall)
				<-msg.Context().Done()
				rival := newWorker(t, dedup.Config{Store: store.Store}, succeed)
				require.ErrorIs(t, rival.deliver(order).Err, dedup.ErrInFlight)
				return nil, msg.Context().Err()
			}).deliver(order)
			require.Equal(t, delivery.PutOff, outcome.Kind)
			require.ErrorIs(t, outcome.Err, dedup.ErrLeaseLost)
			time.Sleep(time.Minute) // the last renewal times out
		})
	}
}

func TestAHandlerRidesOutAShortOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlakyStore()
		outcome := newWorker(t, dedup.Config{Store: store}, func(msg *message.Message) ([]*message.Message, error) {
			store.down.Store(true)
			time.Sleep(20 * time.Second)
			store.down.Store(false)
			time.Sleep(time.Minute)
			return nil, msg.Context().Err()
		}).deliver(order)
		require.Equal(t, delivery.Handled, outcome.Kind)
	})
}

// forgetful has lost every claim by the time it is renewed.
type forgetful struct{ dedup.Store }

func (forgetful) Renew(context.Context, string, string, time.Duration) (bool, error) {
	return false, nil
}

func TestALostLeaseCancelsTheHandlerAndCostsNoRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		outcome := newWorker(t, dedup.Config{Store: forgetful{dedup.NewMemoryStore(0)}}, awaitCancel).deliver(order)
		require.Equal(t, delivery.PutOff, outcome.Kind)
		require.ErrorIs(t, outcome.Err, dedup.ErrLeaseLost)
	})
}

func TestAHungHandlerFailsAtMaxHold(t *testing.T) {
	for _, maxHold := range []time.Duration{time.Second, 95 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			outcome := newWorker(t, dedup.Config{Store: dedup.NewMemoryStore(0), MaxHold: maxHold}, awaitCancel).deliver(order)
			require.Equal(t, delivery.Retried, outcome.Kind)
			require.ErrorIs(t, outcome.Err, dedup.ErrMaxHold)
			require.Equal(t, maxHold, outcome.Duration)
		})
	}
}

func TestNoMaxHoldOverridesAnInheritedLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := dedup.Config{MaxHold: dedup.NoMaxHold}.Or(dedup.Config{Store: dedup.NewMemoryStore(0), MaxHold: time.Minute})
		outcome := newWorker(t, config, func(msg *message.Message) ([]*message.Message, error) {
			time.Sleep(25 * time.Hour)
			return nil, msg.Context().Err()
		}).deliver(order)
		require.Equal(t, delivery.Handled, outcome.Kind)
	})
}

func TestAStoreThatIsDownPausesUnlessFailOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlakyStore()
		store.stalled.Store(true)
		outcome := newWorker(t, dedup.Config{Store: store}, succeed).deliver(order)
		require.Equal(t, delivery.Paused, outcome.Kind)
		require.ErrorIs(t, outcome.Err, dedup.ErrUnavailable)
		require.Equal(t, delivery.Handled, newWorker(t, dedup.Config{Store: store, WhenDown: dedup.FailOpen}, succeed).deliver(order).Kind)
	})
}

func TestAFailedCommitIsStillAcked(t *testing.T) {
	store := newFlakyStore()
	outcome := newWorker(t, dedup.Config{Store: store}, func(*message.Message) ([]*message.Message, error) {
		store.down.Store(true)
		return nil, nil
	}).deliver(order)
	require.Equal(t, delivery.Handled, outcome.Kind)
}

func TestAFailedReleaseOnlyDelaysTheRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlakyStore()
		outcome := newWorker(t, dedup.Config{Store: store}, func(*message.Message) ([]*message.Message, error) {
			store.down.Store(true)
			return nil, errBroken
		}).deliver(order)
		require.Equal(t, delivery.Retried, outcome.Kind)

		store.down.Store(false)
		w := newWorker(t, dedup.Config{Store: store}, succeed)
		require.Equal(t, delivery.PutOff, w.deliver(order).Kind)
		time.Sleep(30 * time.Second)
		require.Equal(t, delivery.Handled, w.deliver(order).Kind)
	})
}

// As when Watermill's Retry is outermost, and a middleware between it and ours fails.
func TestACallThatAnOuterMiddlewareRepeatsLeavesNoClaimBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorker(t, dedup.Config{Store: dedup.NewMemoryStore(0)}, succeed)
		inner := w.chain
		w.chain = func(msg *message.Message) ([]*message.Message, error) {
			_, _ = inner(msg)
			return inner(msg)
		}
		require.Equal(t, delivery.Handled, w.deliver(order).Kind)
	})
}
