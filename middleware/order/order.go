// Package order runs the messages of one key one at a time, in the queue's order, through retries
// and hand-overs. A key that waits holds up no other.
//
// One instance owns the queue, and the others stand by. When a message must wait, the later ones
// of its key each take a ticket and wait in the broker too. The [Store] has only the tickets.
//
// It is set in a pond's Policy, and is no middleware to add by itself: an instance must know
// that a queue is ordered before it reads from it.
package order

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/messagekey"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/setting"
	"github.com/millpond-go/millpond/internal/span"
)

// Config is an order policy. Its zero value keeps no order.
type Config struct {
	// Key says which messages must keep their order. [None] turns an inherited order off.
	Key Key
	// Store remembers the blocked keys, and which instance owns the queue.
	Store Store `json:"-" yaml:"-"`
	// WhenParked is what becomes of a key whose first message is parked. Zero means [ParkBehind].
	WhenParked WhenParked
	// LostAfter is how long a key waits for a message that is overdue, before it goes on
	// without it and reports that. Zero means 10m.
	LostAfter time.Duration `json:",omitzero" yaml:",omitempty"`
}

// WhenParked says what follows the parking of a key's first message. Its text form is its value.
type WhenParked string

const (
	// ParkBehind parks the key's later messages too. A replay restores their order.
	ParkBehind WhenParked = "park-behind"
	// Continue goes on with the key's next message.
	Continue WhenParked = "continue"
)

var defaults = Config{Key: None, WhenParked: ParkBehind, LostAfter: 10 * time.Minute}

// Or returns c with each unset field taken from parent.
func (c Config) Or(parent Config) Config {
	c.Key = messagekey.Or(c.Key, parent.Key)
	if c.Store == nil {
		c.Store = parent.Store
	}
	c.WhenParked = cmp.Or(c.WhenParked, parent.WhenParked)
	c.LostAfter = cmp.Or(c.LostAfter, parent.LostAfter)
	return c
}

// New is for a pond to call. It returns nil for a config that keeps no order, or what is wrong
// with config. park is the middleware that parks messages behind a parked one.
func New(config Config, handler string, park message.HandlerMiddleware) (*scheduler.Order, error) {
	config = config.Or(defaults)
	key, err := messagekey.Func(config.Key, "Order.Key")
	if err = cmp.Or(err, config.validate(key != nil)); err != nil || key == nil {
		return nil, err
	}
	return &scheduler.Order{
		Handler: handler, Key: key, Store: config.Store, Park: park,
		Continue: config.WhenParked == Continue, LostAfter: config.LostAfter,
	}, nil
}

func (c Config) validate(isOn bool) error {
	switch {
	case isOn && c.Store == nil:
		return errors.New("Order.Store is nil, so a restart would forget which keys are blocked; use redisorder.New or pgorder.New, or retry.InPlace to block the whole queue with no store")
	case c.WhenParked != ParkBehind && c.WhenParked != Continue:
		return fmt.Errorf("Order.WhenParked is %.40q; use %s or %s", c.WhenParked, ParkBehind, Continue)
	case c.LostAfter < time.Second || c.LostAfter > span.Max:
		return fmt.Errorf("Order.LostAfter is %s; use 1s to a year, such as 10*time.Minute", c.LostAfter)
	}
	return nil
}

// UnmarshalJSON reads the fields as text, over those that are set. An "off", "none" or "never"
// means [None], for Key or in place of the fields.
func (c *Config) UnmarshalJSON(data []byte) error { return setting.FromJSON(data, c.UnmarshalYAML) }

// UnmarshalYAML is [Config.UnmarshalJSON] for the YAML libraries.
func (c *Config) UnmarshalYAML(decode func(any) error) error {
	var text struct {
		Key        Key
		WhenParked string
		LostAfter  span.Text
	}
	if setting.SaysOff(decode) {
		text.Key = None
	} else if err := decode(&text); err != nil {
		return err
	}
	*c = Config{
		Key:        text.Key,
		WhenParked: WhenParked(strings.ToLower(strings.TrimSpace(text.WhenParked))),
		LostAfter:  time.Duration(text.LostAfter),
	}.Or(*c)
	return nil
}
