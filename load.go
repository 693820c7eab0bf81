package millpond

import (
	"cmp"
	"fmt"
	"time"

	"github.com/millpond-go/millpond/internal/setting"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

// LoadPolicies reads Default and Handlers from YAML or JSON. What data leaves out keeps its
// value, so stores and rules can be set in code first. A misspelt field or an unreadable value
// is an error that names it and its line, and leaves c unchanged. [New] checks the values' ranges.
func (c *Config) LoadPolicies(data []byte) error {
	file := struct {
		Default  Policy
		Handlers map[string]Policy
	}{c.Default, c.Handlers}
	if err := setting.Load(data, &file); err != nil {
		return fmt.Errorf("millpond: policies: %w", err)
	}
	c.Default, c.Handlers = file.Default, file.Handlers
	return nil
}

// UnmarshalJSON reads a policy as text, over the fields that are set.
func (p *Policy) UnmarshalJSON(data []byte) error { return setting.FromJSON(data, p.UnmarshalYAML) }

// UnmarshalYAML is [Policy.UnmarshalJSON] for the YAML libraries.
func (p *Policy) UnmarshalYAML(decode func(any) error) error {
	text := struct {
		Retry   retry.Config
		Dedup   dedup.Config
		Poison  poison.Config
		Brake   brake.Config
		Order   order.Config
		Limit   limit.Config
		Timeout setting.Optional[time.Duration]
		Skip    bool
	}{Retry: p.Retry, Dedup: p.Dedup, Poison: p.Poison, Brake: p.Brake, Order: p.Order, Limit: p.Limit, Skip: p.Skip}
	if err := decode(&text); err != nil {
		return err
	}
	p.Retry, p.Dedup, p.Poison, p.Brake, p.Skip = text.Retry, text.Dedup, text.Poison, text.Brake, text.Skip
	p.Order, p.Limit = text.Order, text.Limit
	p.Timeout = cmp.Or(text.Timeout.Get(NoTimeout), p.Timeout)
	return nil
}
