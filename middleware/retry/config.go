package retry

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/setting"
)

// Config is a retry policy. Its zero value retries after 1s, 10s, 1m, 10m and 1h.
type Config struct {
	// Backoff is the schedule. [Never] turns retries off.
	Backoff Backoff
	// Rules give some errors another schedule; the first that matches wins. A message has
	// one retry count, whichever rules it meets. [NoRules] turns inherited rules off.
	Rules []Rule `json:"-" yaml:"-"`
	// Jitter lengthens each delay at random by up to this fraction of it, so that messages
	// which failed together return apart. Zero means none, as does [NoJitter].
	Jitter float64 `json:",omitzero" yaml:",omitempty"`
	// MaxAge gives up rather than retry or snooze a message later than this after its first
	// failure or snooze. Zero means no limit, as does [NoMaxAge].
	MaxAge time.Duration `json:",omitzero" yaml:",omitempty"`
	// Immediate is how many times a message is retried at once before its
	// first wait. These come on top of Backoff. Zero means none, as does [NoImmediate].
	Immediate int `json:",omitzero" yaml:",omitempty"`
	// Wait is where a message waits for its retry. Zero means [InBroker].
	Wait Place `json:",omitzero" yaml:",omitempty"`
}

// Place is where a message waits. Its text form is its value.
type Place string

const (
	// InBroker lets the queue go on while the message waits.
	InBroker Place = "in-broker"
	// InPlace keeps the message and holds up its queue, which so keeps its order at concurrency 1.
	// The broker takes back a message that is kept for 30m, so an unset MaxAge means 25m.
	InPlace Place = "in-place"
)

// These turn off what a policy would otherwise inherit.
const (
	NoJitter    float64       = math.SmallestNonzeroFloat64
	NoMaxAge    time.Duration = math.MaxInt64
	NoImmediate int           = math.MinInt32
)

// NoRules turns off the rules that a policy would otherwise inherit.
var NoRules = []Rule{}

const (
	maxJitter     = 10
	maxImmediate  = 100
	maxAgeInPlace = 25 * time.Minute
)

// Rule gives the errors that When matches their own Backoff. [Never] sends them straight to poison.
type Rule struct {
	When    func(error) bool
	Backoff Backoff
}

// Is matches errors by [errors.Is].
func Is(target error) func(error) bool {
	return func(err error) bool { return errors.Is(err, target) }
}

// As matches errors by type, as [errors.As] does.
func As[E error]() func(error) bool {
	return func(err error) bool {
		_, ok := errors.AsType[E](err)
		return ok
	}
}

// Or returns c with each unset field taken from parent.
func (c Config) Or(parent Config) Config {
	if isUnset(c.Backoff) {
		c.Backoff = parent.Backoff
	}
	if c.Rules == nil {
		c.Rules = parent.Rules
	}
	c.Jitter = cmp.Or(c.Jitter, parent.Jitter)
	c.MaxAge = cmp.Or(c.MaxAge, parent.MaxAge)
	c.Immediate = cmp.Or(c.Immediate, parent.Immediate)
	c.Wait = cmp.Or(c.Wait, parent.Wait)
	return c
}

// Tiers returns the distinct delays that the policy lists, rules included.
func (c Config) Tiers() []time.Duration {
	if c.Wait == InPlace {
		return nil
	}
	tiers := Tiers(orDefault(c.Backoff))
	for _, rule := range c.Rules {
		tiers = append(tiers, Tiers(rule.Backoff)...)
	}
	slices.Sort(tiers)
	return slices.Compact(tiers)
}

func (c Config) validate() error {
	if err := validateBackoff(orDefault(c.Backoff)); err != nil {
		return fmt.Errorf("Retry.Backoff %w", err)
	}
	for i, rule := range c.Rules {
		if rule.When == nil {
			return fmt.Errorf("Retry.Rules[%d].When is nil; use retry.Is, retry.As or a function", i)
		}
		if err := validateBackoff(rule.Backoff); err != nil {
			return fmt.Errorf("Retry.Rules[%d].Backoff %w", i, err)
		}
	}
	switch {
	case !(c.Jitter >= 0 && c.Jitter <= maxJitter):
		return fmt.Errorf("Retry.Jitter is %v; use a fraction from 0 to %d, such as 0.2", c.Jitter, maxJitter)
	case c.Wait != "" && c.Wait != InBroker && c.Wait != InPlace:
		return fmt.Errorf("Retry.Wait is %.40q; use %s or %s", c.Wait, InBroker, InPlace)
	case c.MaxAge < 0:
		return fmt.Errorf("Retry.MaxAge is %s; use a positive duration, or retry.NoMaxAge", c.MaxAge)
	case c.Immediate != NoImmediate && (c.Immediate < 0 || c.Immediate > maxImmediate):
		return fmt.Errorf("Retry.Immediate is %d; use 1 to %d, or retry.NoImmediate", c.Immediate, maxImmediate)
	}
	return nil
}

// UnmarshalJSON reads the fields as text, over those that are set. A zero, "off", "none" or
// "never" turns a field off, or in place of the fields all retries. Rules can only be turned off.
func (c *Config) UnmarshalJSON(data []byte) error { return setting.FromJSON(data, c.UnmarshalYAML) }

// UnmarshalYAML is [Config.UnmarshalJSON] for the YAML libraries.
func (c *Config) UnmarshalYAML(decode func(any) error) error {
	if setting.SaysOff(decode) {
		*c = Config{Backoff: Never, Rules: NoRules, Immediate: NoImmediate}.Or(*c)
		return nil
	}
	var text struct {
		Backoff   Schedule
		Rules     setting.Off
		Jitter    setting.Optional[float64]
		MaxAge    setting.Optional[time.Duration]
		Immediate setting.Optional[int]
		Wait      string
	}
	if err := decode(&text); err != nil {
		return err
	}
	*c = Config{
		Backoff:   text.Backoff,
		Jitter:    text.Jitter.Get(NoJitter),
		MaxAge:    text.MaxAge.Get(NoMaxAge),
		Immediate: text.Immediate.Get(NoImmediate),
		Wait:      Place(strings.ToLower(strings.TrimSpace(text.Wait))),
	}.Or(*c)
	if text.Rules {
		c.Rules = NoRules
	}
	return nil
}
