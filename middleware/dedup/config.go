package dedup

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/setting"
	"github.com/millpond-go/millpond/internal/span"
)

// Config is a dedup policy. Its zero value deduplicates nothing: give it a Store or an Inbox.
type Config struct {
	// Store remembers the keys. [None] turns an inherited store or inbox off.
	Store Store `json:"-" yaml:"-"`
	// Inbox, in place of Store, commits each key in the handler's own transaction.
	// It has no use for Lease or WhenDown.
	Inbox Inbox `json:"-" yaml:"-"`
	// Key says which messages are the same. Zero means [ByIDAndContent].
	Key Key
	// Window is how long a handled message is remembered. Zero means 1h.
	Window time.Duration `json:",omitzero" yaml:",omitempty"`
	// Lease is how long a claim outlives a dead worker. Zero means 30s.
	Lease time.Duration `json:",omitzero" yaml:",omitempty"`
	// MaxHold is how long one call may hold its claim. The handler is then cancelled, and
	// its error is a failure like any other. Zero means 24h; [NoMaxHold] means no limit.
	MaxHold time.Duration `json:",omitzero" yaml:",omitempty"`
	// WhenDown is what to do while the store gives no answer. Zero means [FailClosed].
	WhenDown Fallback
}

// NoMaxHold renews a claim for as long as its handler runs.
const NoMaxHold time.Duration = math.MaxInt64

// Fallback is what to do while the store is down. Its text form is its value.
type Fallback string

const (
	// FailClosed starts no call until the store is back.
	FailClosed Fallback = "fail-closed"
	// FailOpen handles messages unchecked, so a duplicate may be handled too, even at the same time.
	FailOpen Fallback = "fail-open"
)

const (
	minLease  = 100 * time.Millisecond
	maxWindow = 10 * span.Max
)

var defaults = Config{Key: ByIDAndContent, Window: time.Hour, Lease: 30 * time.Second, MaxHold: span.Day, WhenDown: FailClosed}

// Or returns c with each unset field taken from parent. Store and Inbox count as one field.
func (c Config) Or(parent Config) Config {
	if c.Store == nil && c.Inbox == nil {
		c.Store, c.Inbox = parent.Store, parent.Inbox
	}
	if c.Key.spec.Kind == "" {
		c.Key = parent.Key
	}
	c.Window = cmp.Or(c.Window, parent.Window)
	c.Lease = cmp.Or(c.Lease, parent.Lease)
	c.MaxHold = cmp.Or(c.MaxHold, parent.MaxHold)
	c.WhenDown = cmp.Or(c.WhenDown, parent.WhenDown)
	return c
}

func (c Config) validate() error {
	switch keyErr := c.Key.spec.Check("Dedup.Key"); {
	case c.Store != nil && c.Inbox != nil:
		return errors.New("Dedup.Store and Dedup.Inbox are both set; use one")
	case keyErr != nil:
		return keyErr
	case c.Window < time.Millisecond || c.Window > maxWindow:
		return fmt.Errorf("Dedup.Window is %s; use 1ms to ten years, such as time.Hour", c.Window)
	case c.Lease < minLease || c.Lease > span.Day:
		return fmt.Errorf("Dedup.Lease is %s; use %s to 24h, such as 30*time.Second", c.Lease, minLease)
	case c.MaxHold < time.Millisecond:
		return fmt.Errorf("Dedup.MaxHold is %s; use at least 1ms, or dedup.NoMaxHold", c.MaxHold)
	case c.WhenDown != FailClosed && c.WhenDown != FailOpen:
		return fmt.Errorf("Dedup.WhenDown is %.40q; use %s or %s", c.WhenDown, FailClosed, FailOpen)
	}
	return nil
}

// UnmarshalJSON reads the fields as text, over those that are set. A zero, "off", "none" or "never"
// means [NoMaxHold] for MaxHold, and [None] for Store, for Inbox or in place of the fields.
func (c *Config) UnmarshalJSON(data []byte) error { return setting.FromJSON(data, c.UnmarshalYAML) }

// UnmarshalYAML is [Config.UnmarshalJSON] for the YAML libraries.
func (c *Config) UnmarshalYAML(decode func(any) error) error {
	var text struct {
		Store, Inbox  setting.Off
		Key           Key
		Window, Lease span.Text
		MaxHold       setting.Optional[time.Duration]
		WhenDown      string
	}
	if setting.SaysOff(decode) {
		text.Store = true
	} else if err := decode(&text); err != nil {
		return err
	}
	*c = Config{
		Key:      text.Key,
		Window:   time.Duration(text.Window),
		Lease:    time.Duration(text.Lease),
		MaxHold:  text.MaxHold.Get(NoMaxHold),
		WhenDown: Fallback(strings.ToLower(strings.TrimSpace(text.WhenDown))),
	}.Or(*c)
	if text.Store || text.Inbox {
		c.Store, c.Inbox = None, nil
	}
	return nil
}
