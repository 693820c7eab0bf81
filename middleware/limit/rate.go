package limit

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/setting"
	"github.com/millpond-go/millpond/internal/span"
)

// Rate is a number of calls in a period, evenly spaced. Its zero value is unset.
type Rate struct {
	count  float64
	period time.Duration
}

// Unlimited turns off the rate that a policy would otherwise inherit.
var Unlimited = Rate{count: math.Inf(1), period: time.Second}

const (
	minInterval = time.Microsecond
	maxPeriod   = span.Max
)

// Per returns the rate of n calls in each period.
func Per(n int, period time.Duration) Rate {
	if n == 0 && period == 0 {
		period = -1 // a mistake, and not an unset rate
	}
	return Rate{float64(n), period}
}

// Interval is the time between two calls.
func (r Rate) Interval() time.Duration { return time.Duration(math.Ceil(float64(r.period) / r.count)) }

func (r Rate) validate() error {
	if r == (Rate{}) || r == Unlimited {
		return nil
	}
	if interval := float64(r.period) / r.count; r.count <= 0 || !(interval >= float64(minInterval) && interval <= float64(maxPeriod)) {
		return fmt.Errorf("is %v in %s; use from one a year to a million a second, such as limit.Per(50, time.Second)", r.count, r.period)
	}
	return nil
}

// String returns the text form, such as 50/s or 100/5m.
func (r Rate) String() string {
	switch r {
	case Rate{}:
		return ""
	case Unlimited:
		return "none"
	}
	period := span.Format(r.period)
	if period == "1s" || period == "1m" || period == "1h" {
		period = period[1:]
	}
	return strconv.FormatFloat(r.count, 'f', -1, 64) + "/" + period
}

// MarshalText implements [encoding.TextMarshaler].
func (r Rate) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// A comma counts only before three digits, as it may otherwise be a decimal one.
var rateText = regexp.MustCompile(`^(\d{1,3}(?:[,_]\d{3})+|\d*\.?\d+)\s*(?:/|per\b)\s*(\S.*)$`)

// In much of the world 1.000 is a thousand.
var ambiguousCount = regexp.MustCompile(`^[1-9]\d{0,2}\.\d{3}$`)

// UnmarshalText reads 50/s, 1000/min, 10 per 5 minutes, 0.5/s or none. Spaces and letter case don't matter. Blank text is unset.
func (r *Rate) UnmarshalText(text []byte) error {
	plain := strings.Join(strings.Fields(strings.ToLower(string(text))), " ")
	parts := rateText.FindStringSubmatch(plain)
	switch {
	case plain == "":
		*r = Rate{}
		return nil
	case setting.IsOff(plain) || plain == "unlimited":
		*r = Unlimited
		return nil
	case parts != nil && ambiguousCount.MatchString(parts[1]):
		return fmt.Errorf("the dot in %.40q may be a decimal one or not; write thousands with no dot, such as 1500/h, or a whole number in a longer period, such as 3/2h", text)
	case parts != nil:
		count, _ := strconv.ParseFloat(strings.NewReplacer(",", "", "_", "").Replace(parts[1]), 64)
		if unit := parts[2][0]; unit >= 'a' && unit <= 'z' {
			parts[2] = "1" + parts[2]
		}
		if period, err := span.Parse(parts[2]); err == nil && count > 0 && period > 0 && !math.IsInf(count, 0) {
			*r = Rate{count, period}
			return nil
		}
	}
	return fmt.Errorf("%.40q is not a rate; write a number of calls and a period, such as 50/s, 1000/h or 10/5m", text)
}
