package brake

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/millpond-go/millpond/internal/setting"
	"github.com/millpond-go/millpond/internal/span"
)

// Config says when a handler's brake engages by itself. Its zero value never does.
type Config struct {
	// Failures is how many different messages must fail, with no success between them, to
	// engage the brake. A batch counts as one. Use at least 2. Zero means never, as does [Never].
	Failures int `json:",omitzero" yaml:",omitempty"`
	// When says which errors point to an outage. Nil means all but retry.Permanent ones.
	When func(error) bool `json:"-" yaml:"-"`
	// Probe is the wait before the first probe, which doubles after each that fails. Zero means 1s.
	Probe time.Duration `json:",omitzero" yaml:",omitempty"`
	// MaxProbe caps that wait. Zero means 30s, or Probe if that is longer.
	MaxProbe time.Duration `json:",omitzero" yaml:",omitempty"`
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
		return fmt.Errorf("Brake.Failures is %d; use 2 to %d, so that one bad message cannot engage it, or brake.Never", c.Failures, maxFailures)
	case c.Probe < minProbe:
		return fmt.Errorf("Brake.Probe is %s; use at least %s", c.Probe, minProbe)
	case c.MaxProbe < c.Probe || c.MaxProbe > span.Max:
		return fmt.Errorf("Brake.MaxProbe is %s; use from Probe (%s) to a year", c.MaxProbe, c.Probe)
	}
	return nil
}

// UnmarshalJSON reads every field but When as text, over those that are set. A zero, "off",
// "none" or "never", for Failures or in place of the fields, means [Never].
func (c *Config) UnmarshalJSON(data []byte) error { return setting.FromJSON(data, c.UnmarshalYAML) }

// UnmarshalYAML is [Config.UnmarshalJSON] for the YAML libraries.
func (c *Config) UnmarshalYAML(decode func(any) error) error {
	if setting.SaysOff(decode) {
		c.Failures = Never
		return nil
	}
	var text struct {
		Failures        setting.Optional[int]
		Probe, MaxProbe span.Text
	}
	if err := decode(&text); err != nil {
		return err
	}
	*c = Config{Failures: text.Failures.Get(Never), Probe: time.Duration(text.Probe), MaxProbe: time.Duration(text.MaxProbe)}.Or(*c)
	return nil
}
