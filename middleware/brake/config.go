package brake

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"time"

	"github.com/millpond-go/millpond/internal/span"
)

// Config says when a handler's brake closes by itself. Its zero value never does.
type Config struct {
	// Failures is how many different messages must fail, with no success between them, to
	// close the brake. Use at least 2. Zero means never, as does [Never].
	Failures int
	// When says which errors point to an outage. Nil means all but retry.Permanent ones.
	When func(error) bool `json:"-" yaml:"-"`
	// Probe is the wait before the first probe, which doubles after each that fails. Zero means 1s.
	Probe time.Duration
	// MaxProbe caps that wait. Zero means 30s, or Probe if that is longer.
	MaxProbe time.Duration
}

// Never turns off the Failures that a policy would otherwise inherit.
const Never int = math.MaxInt32

const (
	maxFailures = 100_000
	minProbe    = 10 * time.Millisecond
)

// Or returns c with each unset field taken from parent.
func (c Config) Or(parent Config) Config {
	if c.When == nil {
		c.When = parent.When
	}
	c.Failures = cmp.Or(c.Failures, parent.Failures)
	c.Probe = cmp.Or(c.Probe, parent.Probe)
	c.MaxProbe = cmp.Or(c.MaxProbe, parent.MaxProbe)
	return c
}

func (c Config) withDefaults() Config {
	return c.Or(Config{Failures: Never, Probe: time.Second, MaxProbe: max(30*time.Second, c.Probe)})
}

func (c Config) validate() error {
	switch {
	case c.Failures != Never && (c.Failures < 2 || c.Failures > maxFailures):
		return fmt.Errorf("Brake.Failures is %d; use 2 to %d, so that one bad message cannot close it, or brake.Never", c.Failures, maxFailures)
	case c.Probe < minProbe:
		return fmt.Errorf("Brake.Probe is %s; use at least %s", c.Probe, minProbe)
	case c.MaxProbe < c.Probe || c.MaxProbe > span.Max:
		return fmt.Errorf("Brake.MaxProbe is %s; use from Probe (%s) to a year", c.MaxProbe, c.Probe)
	}
	return nil
}

// UnmarshalJSON reads every field but When, with durations as text.
func (c *Config) UnmarshalJSON(data []byte) error {
	return c.UnmarshalYAML(func(into any) error { return json.Unmarshal(data, into) })
}

// UnmarshalYAML is [Config.UnmarshalJSON] for the YAML libraries.
func (c *Config) UnmarshalYAML(decode func(any) error) error {
	var text struct {
		Failures        int
		Probe, MaxProbe span.Text
	}
	if err := decode(&text); err != nil {
		return err
	}
	*c = Config{Failures: text.Failures, Probe: time.Duration(text.Probe), MaxProbe: time.Duration(text.MaxProbe)}.Or(*c)
	return nil
}
