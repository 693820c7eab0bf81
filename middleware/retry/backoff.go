package retry

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/span"
)

// Backoff is a schedule of retries: [Steps], [Exponential], [Never] or a parsed [Schedule].
type Backoff interface {
	// Delay returns the wait before retry n, counted from 1, or false if there is no such retry.
	Delay(n int) (time.Duration, bool)
	// Validate says what is wrong with the schedule, if anything.
	Validate() error
	// String returns the text form that [Parse] reads.
	String() string
}

const (
	maxRetries = 10_000
	maxTiers   = 100
)

// Never is the backoff with no retries.
var Never Backoff = steps(nil)

var defaultBackoff = Steps(time.Second, 10*time.Second, time.Minute, 10*time.Minute, time.Hour)

type steps []time.Duration

// Steps retries once after each delay: N delays make N+1 calls.
func Steps(delays ...time.Duration) Backoff { return steps(slices.Clone(delays)) }

func (s steps) Delay(n int) (time.Duration, bool) {
	if n < 1 || n > len(s) {
		return 0, false
	}
	return s[n-1], true
}

func (s steps) Validate() error {
	if len(s) > maxRetries {
		return fmt.Errorf("has %d steps; use at most %d", len(s), maxRetries)
	}
	for i, delay := range s {
		if err := span.Check(delay); err != nil {
			return fmt.Errorf("step %d is %w", i+1, err)
		}
	}
	return nil
}

// Exponential multiplies the delay after each retry, and rounds it up to a millisecond.
type Exponential struct {
	// Initial is the delay before the first retry.
	Initial time.Duration
	// Multiplier may be fractional. Zero means 2.
	Multiplier float64
	// Max caps the delay. Zero means no cap but the limit of a year.
	Max time.Duration
	// Retries is how many retries there are, from 1 to 10,000.
	Retries int
}

// Delay implements [Backoff].
func (e Exponential) Delay(n int) (time.Duration, bool) {
	if n < 1 || n > e.Retries {
		return 0, false
	}
	limit := span.Max
	if e.Max > 0 {
		limit = e.Max
	}
	// Capped as a float, which cannot overflow. Microseconds shed its rounding noise.
	delay := time.Duration(min(float64(e.Initial)*math.Pow(e.multiplier(), float64(n-1)), float64(limit)))
	return span.Ceil(delay.Round(time.Microsecond), time.Millisecond), true
}

func (e Exponential) multiplier() float64 {
	if e.Multiplier == 0 {
		return 2
	}
	return e.Multiplier
}

// Validate implements [Backoff].
func (e Exponential) Validate() error {
	if err := span.Check(e.Initial); err != nil {
		return fmt.Errorf("field Initial is %w", err)
	}
	if err := span.Check(e.Max); e.Max != 0 && err != nil {
		return fmt.Errorf("field Max is %w", err)
	}
	switch m := e.multiplier(); {
	case e.Max != 0 && e.Max < e.Initial:
		return fmt.Errorf("field Max is %s, below Initial; use at least %s", e.Max, e.Initial)
	case m < 1 || math.IsNaN(m) || math.IsInf(m, 0):
		return fmt.Errorf("field Multiplier is %v; use 1 or more", m)
	case e.Retries < 1 || e.Retries > maxRetries:
		return fmt.Errorf("field Retries is %d; use 1 to %d, or retry.Never", e.Retries, maxRetries)
	}
	return nil
}

// Tiers returns the distinct delays of b in order of first use. Each gets a queue.
func Tiers(b Backoff) []time.Duration {
	var tiers []time.Duration
	for n := 1; n <= maxRetries && len(tiers) <= maxTiers; n++ {
		delay, ok := b.Delay(n)
		if !ok {
			break
		}
		if !slices.Contains(tiers, delay) {
			tiers = append(tiers, delay)
		}
	}
	return tiers
}

func validateBackoff(b Backoff) error {
	if b == nil {
		return errors.New("is unset; use retry.Never for no retries")
	}
	if err := b.Validate(); err != nil {
		return err
	}
	if len(Tiers(b)) > maxTiers {
		return fmt.Errorf("has more than %d different delays, and each needs a queue; use fewer, or a lower Max", maxTiers)
	}
	return nil
}
