package scheduler

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/ticket"
)

// Order is a handler's policy of order by key.
type Order struct {
	// Handler is empty for the policy of all handlers that have none of their own.
	Handler string
	Key     func(*Delivery, *message.Message) string
	Store   OrderStore
	// Park gives up a message whose Record.Reason is set.
	Park      message.HandlerMiddleware
	Continue  bool
	LostAfter time.Duration
}

// OrderStore is order.Store, which describes it.
type OrderStore interface {
	Owner(ctx context.Context, queue string) (string, error)
	Lease(ctx context.Context, queue, owner string, ttl time.Duration) (previous string, held bool, err error)
	Load(ctx context.Context, queue string) (map[string][]byte, error)
	Save(ctx context.Context, queue, owner string, records map[string][]byte) (bool, error)
}

// Orders are the policies of a pond in which some handler is ordered. The router names a
// subscription's handler only at its first delivery, and by then it must own its queue.
type Orders struct {
	// Of returns nil for a handler that keeps no order.
	Of     func(handler string) *Order
	Stores []OrderStore
	// Uniform says that every handler has the same order.
	Uniform bool
}

// ErrNoOrder matches the reasons for which a subscription cannot be ordered.
var ErrNoOrder = errors.New("cannot keep order")

// ErrSerialSubscriber is why only our own subscriber can keep order.
var ErrSerialSubscriber = fmt.Errorf("%w on the stock subscriber, which can neither stand by nor pass a waiting key; use pond.NewSubscriber, or retry.InPlace", ErrNoOrder)

var errOtherOrder = errors.New("its handler has turned out to have another order than was presumed")

// orderOfHandler returns nil until the handler is known, or if it keeps no order.
func (s *Subscription) orderOfHandler() *Order {
	if s.Orders == nil || s.Handler() == "" {
		return nil
	}
	return s.Orders.Of(s.Handler())
}

func (s *Subscription) isKnownUnordered() bool { return s.Handler() != "" && s.orderOfHandler() == nil }

// handlerNamed lets an unordered handler have its whole window and share its queue at once,
// even if it is skipped and its first call is long.
func (s *Subscription) handlerNamed() {
	if sc := s.scheduler; sc != nil && s.Orders != nil && s.isKnownUnordered() {
		sc.update(func() {
			if wake(sc.wakeWindow); sc.lease != nil {
				sc.lease.wanted = false
			}
		})
	}
}

// checkOrder comes once a delivery has shown who the handler is. It ends a session that was
// opened for another order than the handler's.
func (session *Session) checkOrder() bool {
	s := session.scheduler
	if s.sub.Orders == nil || s.Unordered != nil || session.orderChecked.Load() {
		return true
	}
	if s.sub.orderOfHandler() != session.order.Load() {
		session.Lose(errOtherOrder)
		return false
	}
	session.orderChecked.Store(true)
	return true
}

// mayRunInOrder is the last check before a call. A process that was frozen may have lost its queue.
func (h *held) mayRunInOrder() (bool, error) {
	if refusal := h.session.scheduler.Unordered; refusal != nil && h.Subscription.orderOfHandler() != nil {
		h.Subscription.StoreDown(refusal)
		return false, h.Postpone(refusal)
	}
	if !h.session.checkOrder() {
		return false, ErrInterrupted
	}
	if h.place.key != nil && !h.place.key.sequencer.lease.Load().valid() {
		return false, h.Postpone(errLeaseEnded)
	}
	return true, nil
}

// readKey must come before the delivery is put in line.
func (h *held) readKey(order *Order) {
	if strings.HasPrefix(h.Record.Reason, parkedBehind) { // it could not be parked yet, and its key may have gone on
		h.Record.Reason = ""
	}
	h.arrived = time.Now()
	h.mustNotReturn = false // to finish it at a stop would overtake those that are left
	if h.key = ticket.Key(h.Record.OrderKey); h.key != "" && h.Record.Ticket != "" {
		return
	}
	h.key = ""
	msg, err := h.fetched.Decode()
	if err != nil {
		return // it is parked, and can have no key
	}
	h.decoded = msg
	_, err = Call(func(msg *message.Message) ([]*message.Message, error) {
		h.key = ticket.Key(order.Key(&h.Delivery, msg))
		return nil, nil
	}, msg)
	if err != nil {
		h.keyErr = fmt.Errorf("Order.Key: %w", err)
	}
}

// CheckLease is the innermost middleware of an ordered handler. The lease may have ended
// while those further out waited for a store.
var CheckLease = Middleware(func(d *Delivery, next message.HandlerFunc, msg *message.Message) ([]*message.Message, error) {
	if h, ok := d.settler.(*held); ok && h.place.key != nil && !h.place.key.sequencer.lease.Load().valid() {
		return nil, d.Postpone(errLeaseEnded)
	}
	return next(msg)
}, nil)
