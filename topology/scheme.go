package topology

import (
	"fmt"
	"strings"

	"github.com/millpond-go/millpond/internal/queuespec"
)

// Scheme names the queues. In a pattern, {queue} is the work queue and {delay} a delay such
// as 5m. A name that would pass 255 bytes has its {queue} cut short and a digest added.
type Scheme struct {
	// TierName is the pattern of a retry tier. Empty means "{queue}.retry.{delay}".
	TierName string
	// DLQName is the pattern of a dead-letter queue. Empty means "{queue}.dlq".
	DLQName string
	// SuspectsName is the pattern of the queue where messages that may have crashed a
	// process wait to run alone. Empty means "{queue}.suspects".
	SuspectsName string
	// Prefix starts the names of the ladder and of the catch-all queue, which all
	// services share. Empty means "millpond".
	Prefix string
}

func (s Scheme) withDefaults() Scheme { return Scheme(queuespec.Patterns(s).WithDefaults()) }

// Validate says what is wrong with the scheme, if anything.
func (s Scheme) Validate() error {
	s = s.withDefaults()
	for _, f := range []struct {
		field, pattern string
		queues, delays int
		want           string
	}{
		{"TierName", s.TierName, 1, 1, "{queue} and {delay} once each"},
		{"DLQName", s.DLQName, 1, 0, "{queue} once, some text beside it, and no {delay}"},
		{"SuspectsName", s.SuspectsName, 1, 0, "{queue} once, some text beside it, and no {delay}"},
		{"Prefix", s.Prefix, 0, 0, "plain text"},
	} {
		switch {
		case strings.Count(f.pattern, "{queue}") != f.queues, strings.Count(f.pattern, "{delay}") != f.delays, f.pattern == "{queue}":
			return fmt.Errorf("%s is %q; it needs %s", f.field, f.pattern, f.want)
		case len(f.pattern) > queuespec.MaxPattern:
			return fmt.Errorf("%s is %d bytes long; use at most %d", f.field, len(f.pattern), queuespec.MaxPattern)
		case strings.HasPrefix(f.pattern+".", "amq."):
			return fmt.Errorf(`%s is %q; the broker reserves names that start with "amq."`, f.field, f.pattern)
		}
	}
	if s.DLQName == s.SuspectsName {
		return fmt.Errorf("DLQName and SuspectsName are both %q; they must differ", s.DLQName)
	}
	return nil
}
