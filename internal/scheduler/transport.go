package scheduler

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

var (
	// ErrStandby means that another consumer has the queue to itself.
	ErrStandby = errors.New("another instance has the queue to itself")
	// ErrSilent means that the connection was given up for want of heartbeats.
	ErrSilent = errors.New("the broker fell silent")
	// ErrConsumerTimeout means that the broker has taken its deliveries back.
	ErrConsumerTimeout = errors.New("a message outlasted the broker's consumer timeout")
)

// Open declares what a subscription needs, and returns a channel that is not consuming yet.
// The channel passes its deliveries to session, and ends session if it is lost.
type Open func(ctx context.Context, session *Session) (Channel, error)

// Channel is a transport's side of a [Session].
type Channel interface {
	// Consume starts a consumer that has at most prefetch deliveries unacked. Those of
	// earlier consumers do not count.
	Consume(ctx context.Context, prefetch int) error
	// Cancel ends the consumer, and returns once the session has all its deliveries. With
	// keepOrder it does nothing, and reports false, if a delivery might be on its way.
	Cancel(ctx context.Context, keepOrder bool) (bool, error)
	// Close returns every unacked delivery to the front of its queue.
	Close()

	// Vacant reports that the queue has no consumer and, with ordered, that no channel owns it.
	Vacant(ctx context.Context, ordered bool) (bool, error)
	// Ownership tells an instance that does not know its handler yet whether others order the queue.
	Ownership(ctx context.Context) (Ownership, error)
	// Own marks the queue as this channel's until it is closed, and passes operators' commands
	// to [Session.Command]. It fails with [ErrStandby] if another channel has done so too.
	Own(ctx context.Context) error
}

// Ownership is what the broker shows of a queue's order.
type Ownership int

// A queue is ordered from the first [Channel.Vacant] that says so, and owned during a [Channel.Own].
const (
	NeverOrdered Ownership = iota
	Unowned
	Owned
)

// Fetched is a message that the transport keeps unacked until it is told otherwise.
type Fetched interface {
	Broker
	// Decode returns the message for the router.
	Decode() (*message.Message, error)
	Ack()
	// Drop rejects the message as the broker's own subscriber would.
	Drop()
	// GiveBack returns the message to its queue once the consumer has been cancelled.
	GiveBack()
}

// Arrival is a delivery as a [Channel] hands it over.
type Arrival struct {
	// Source needs no Broker.
	Source
	Fetched Fetched
	Size    int
	HasID   bool
	// Expired marks a copy that has just left a delay queue.
	Expired bool
	// MustNotReturn marks a message that is near its queue's delivery limit. One more return
	// would cost it its place, since only a copy starts the count again.
	MustNotReturn bool
	// AtRisk counts its deliveries, with this one, since it has been so near that it needs that copy.
	AtRisk int
	// Divert, if set, decides the message's fate in place of the handler.
	Divert func(*Delivery) error
}

// Settings are a subscriber's, once they have been checked.
type Settings struct {
	Concurrency int
	// Prefetch is the window, or zero for one that follows the work.
	Prefetch int
	// ExactPrefetch says that the user asked for Prefetch, which a preset's count is not.
	ExactPrefetch bool
	// Quorum says that the queue is declared as a quorum queue.
	Quorum bool
	// Unordered is why the queue cannot be ordered, if it cannot.
	Unordered    error
	DrainTimeout time.Duration
	Consumer     ConsumerKind
	// DropNacked drops a nacked message of a handler that has no policy.
	DropNacked bool
}

// ConsumerKind says what may be done to a consumer while its subscription lasts.
type ConsumerKind int

const (
	// Replaceable consumers can be cancelled at any time, which is how a prefetch is changed.
	Replaceable ConsumerKind = iota
	// Sole consumers hand the queue to another instance when they are cancelled.
	Sole
	// Permanent consumers take their auto-delete queue with them.
	Permanent
)
