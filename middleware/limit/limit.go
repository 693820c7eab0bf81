// Package limit keeps a handler's calls to a rate: in one process or, with a shared [Store], among
// all instances. Waiting spends no retry and takes no slot.
//
// Under a rate for the whole queue, the queue waits. Under a rate for each [Key], the messages of a
// key that is over its rate wait in the broker and the others go on. While the store is down, no call starts.
package limit

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/messagekey"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/setting"
)

// Config is a rate limit. Its zero value limits nothing.
type Config struct {
	// Rate is how often a call may start, retries included. [Unlimited] turns an inherited rate off.
	Rate Rate `json:",omitzero" yaml:",omitempty"`
	// Burst is how many calls may start close together after a quiet time. No period has more calls
	// than its rate and this. Zero means a tenth of a second's worth, and at least 1.
	Burst int `json:",omitzero" yaml:",omitempty"`
	// Key, if set, gives each of its values the whole rate. Messages with an empty key share one.
	Key Key
	// Store shares the rate among instances. Nil means that each process has the whole rate.
	Store Store `json:"-" yaml:"-"`
}

// Key tells apart the messages that have a rate of their own, such as a tenant's. It is read
// before any middleware runs. Its text forms are header:NAME, correlation-id, routing-key and none.
type Key = messagekey.Key

var (
	// NoKey turns off the key that a policy would otherwise inherit.
	NoKey = messagekey.None
	// ByRoutingKey goes by the routing key that a message was first published with.
	ByRoutingKey = messagekey.ByRoutingKey
)

// ByHeader goes by the metadata value of that name.
func ByHeader(name string) Key { return messagekey.ByHeader(name) }

// ByFunc goes by what key returns. It should be quick, and must not change the message.
func ByFunc(key func(*message.Message) string) Key { return messagekey.ByFunc(key) }

const (
	maxBurst = 1_000_000
	// A call can start a little after its time. The burst leaves room for that many to be late together.
	maxSlack = 50 * time.Millisecond
	minSlack = 5 * time.Millisecond
)

// Or returns c with each unset field taken from parent. A rate of its own does not inherit a burst.
func (c Config) Or(parent Config) Config {
	if c.Rate == (Rate{}) {
		c.Rate, c.Burst = parent.Rate, cmp.Or(c.Burst, parent.Burst)
	}
	if c.Store == nil {
		c.Store = parent.Store
	}
	c.Key = messagekey.Or(c.Key, parent.Key)
	return c
}

// New returns the middleware for one handler, or what is wrong with config. It belongs inside the retry middleware.
func New(config Config) (message.HandlerMiddleware, error) {
	key, err := messagekey.Func(config.Key, "Limit.Key")
	if err = cmp.Or(err, config.validate()); err != nil {
		return nil, err
	}
	rate, store := config.Rate, config.Store
	if rate == (Rate{}) || rate == Unlimited {
		return func(next message.HandlerFunc) message.HandlerFunc { return next }, nil
	}
	if store == nil {
		store = newLocalStore()
	}
	interval := rate.Interval()
	burst := cmp.Or(config.Burst, max(1, int(100*time.Millisecond/interval)))
	atOnce := max(1, burst-int(maxSlack/interval))
	l := &scheduler.Limit{Interval: interval, Burst: atOnce, Slack: max(minSlack, time.Duration(burst-atOnce+1)*interval), Key: key}
	l.Reserve = func(ctx context.Context, queue string, horizon time.Duration, wanted map[string]int) (map[string]scheduler.Grant, error) {
		keys, requests := make([]string, 0, len(wanted)), make([]Request, 0, len(wanted))
		for key, n := range wanted {
			keys = append(keys, key)
			// A rate that has been raised must not wait for what was taken at the old one.
			requests = append(requests, Request{Key: digest.Of(nil, queue, key, interval.String()), Count: n, Interval: interval, Burst: atOnce, Horizon: horizon})
		}
		answers, err := store.Reserve(ctx, requests)
		if err != nil || len(answers) != len(keys) {
			return nil, cmp.Or(err, fmt.Errorf("%d answers to %d requests", len(answers), len(keys)))
		}
		grants := make(map[string]scheduler.Grant, len(keys))
		for i, key := range keys {
			grants[key] = scheduler.Grant(answers[i])
		}
		return grants, nil
	}
	return l.Middleware(), nil
}

func (c Config) validate() error {
	if err := c.Rate.validate(); err != nil {
		return fmt.Errorf("Limit.Rate %w", err)
	}
	if c.Burst < 0 || c.Burst > maxBurst || c.Rate.count > 0 && float64(c.Burst)*float64(c.Rate.Interval()) > float64(maxPeriod) {
		return fmt.Errorf("Limit.Burst is %d; use 1 to %d, and at most a year's worth", c.Burst, maxBurst)
	}
	return nil
}

// UnmarshalJSON reads the fields as text, over those that are set. In place of the fields it takes
// a rate alone, or an "off", "none" or "never".
func (c *Config) UnmarshalJSON(data []byte) error { return setting.FromJSON(data, c.UnmarshalYAML) }

// UnmarshalYAML is [Config.UnmarshalJSON] for the YAML libraries.
func (c *Config) UnmarshalYAML(decode func(any) error) error {
	var text struct {
		Rate  setting.Scalar
		Burst setting.Optional[int]
		Key   Key
	}
	if decode(&text.Rate) != nil {
		if err := decode(&text); err != nil {
			return err
		}
	}
	var rate Rate
	if err := rate.UnmarshalText([]byte(text.Rate)); err != nil {
		return err
	}
	*c = Config{Rate: rate, Burst: text.Burst.Get(0), Key: text.Key}.Or(*c)
	return nil
}
