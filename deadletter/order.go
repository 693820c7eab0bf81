package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/millpond-go/millpond/internal/ticket"
)

// MaxBlockedKeys is the most that [Order.List] returns, since the owner answers in one message.
const MaxBlockedKeys = 5000

var (
	// ErrNotOrdered means that no instance with an order policy has ever read the queue.
	ErrNotOrdered = errors.New("is not ordered")
	// ErrNoOwner means that no instance is keeping the queue's order now, or that it does not answer.
	ErrNoOwner = errors.New("has no owner")
	// ErrNotBlocked means that no message of the key waits for an earlier one.
	ErrNotBlocked = errors.New("is not blocked")
)

// Order is the blocked keys of one ordered work queue. Only the instance that owns the queue knows
// them, so its methods ask that instance, through the broker. They fail with [ErrNotOrdered] or [ErrNoOwner].
//
// A key is given as the handler's policy reads it, or as a [BlockedKey] has it. It must be exact.
type Order struct {
	client *Client
	queue  string
}

// Order returns the blocked keys of a work queue.
func (c *Client) Order(queue string) *Order { return &Order{client: c, queue: queue} }

// BlockedKey is a key whose first message has yet to succeed. Its text comes from outside: escape it before you show it.
type BlockedKey struct {
	// Key is shortened and ends in a digest if it is over 200 bytes long, or is not plain text.
	Key   string    `json:"key"`
	Since time.Time `json:"since"`
	// Error is the key's last failure. It is empty if none of its messages has failed.
	Error string `json:"error"`
	// First is the ticket of the message that the others wait for, and Behind is how many they are.
	First  string `json:"first"`
	Behind int    `json:"behind"`
	// Parked says that the first is parked, and Due is when it returns if it waits.
	// With neither, it is running or on its way.
	Parked bool      `json:"parked"`
	Due    time.Time `json:"due,omitzero"`
}

// List returns the keys that have been blocked longest, oldest first, and how many are blocked in all.
// A limit of zero means [MaxBlockedKeys].
func (o *Order) List(ctx context.Context, limit int) (keys []BlockedKey, total int, err error) {
	if limit < 0 || limit > MaxBlockedKeys {
		return nil, 0, fmt.Errorf("the limit is %d; use 1 to %d", limit, MaxBlockedKeys)
	}
	answer, err := o.ask(ctx, ticket.Command{List: cmp.Or(limit, MaxBlockedKeys)})
	for _, blocked := range answer.Blocked {
		keys = append(keys, BlockedKey(blocked))
	}
	return keys, answer.Total, err
}

// Get returns one key, or an error that matches [ErrNotBlocked].
func (o *Order) Get(ctx context.Context, key string) (BlockedKey, error) {
	key = ticket.Key(key)
	found, err := o.lookUp(ctx, []string{key})
	blocked, ok := found[key]
	if err == nil && !ok {
		err = fmt.Errorf("key %q of queue %q %w; a key must be exact, in its letter case too", key, o.queue, ErrNotBlocked)
	}
	return blocked, err
}

// holds reports whether m still has a place in the key's order, which one that was skipped has not.
func (k BlockedKey) holds(m *Message) bool {
	own, first := ticket.Parse(m.ticket), ticket.Parse(k.First)
	// Each owner has a series of its own, and the numbers start again once a key has been forgotten.
	isEarlier := own.Series != first.Series && !m.Parked.IsZero() && m.Parked.Before(k.Since)
	return m.OrderKey == k.Key && own.Number >= first.Number && !isEarlier
}

func (k BlockedKey) firstOnly() Filter {
	return Filter{OrderKey: k.Key, Limit: 1, where: func(m *Message) bool { return m.ticket == k.First }}
}
