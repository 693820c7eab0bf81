package retry

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/setting"
	"github.com/millpond-go/millpond/internal/span"
)

const (
	maxTextLength   = 64 << 10
	exponentialForm = "exponential(initial=1s,multiplier=2,max=1h,retries=5)"
)

// Parse reads a backoff in one of its text forms. Spaces and letter case don't matter.
//
//	5m,10m,15m,20m
//	exponential(initial=1s,multiplier=2,max=1h,retries=5)
//	never
//
// "off", "none" and 0 also mean never.
func Parse(text string) (Backoff, error) {
	if len(text) > maxTextLength {
		return nil, fmt.Errorf("backoff is %d bytes long; the limit is %d", len(text), maxTextLength)
	}
	backoff, err := parse(strings.ToLower(strings.TrimSpace(text)))
	if err == nil {
		err = validateBackoff(backoff)
	}
	if err != nil {
		return nil, fmt.Errorf("backoff %.80q: %w", text, err)
	}
	return backoff, nil
}

func parse(text string) (Backoff, error) {
	switch {
	case text == "":
		return nil, errors.New(`is empty; write delays such as 5m,10m, or "never"`)
	case setting.IsOff(text):
		return Never, nil
	}
	if fields, ok := strings.CutPrefix(strings.Join(strings.Fields(text), ""), "exponential"); ok {
		return parseExponential(fields)
	}
	var delays steps
	for i, part := range strings.Split(strings.TrimSuffix(text, ","), ",") {
		delay, err := span.Parse(part)
		if err != nil {
			return nil, fmt.Errorf("step %d: %w", i+1, err)
		}
		// "5m 10m" would otherwise be one step of 15m.
		if parts := strings.Fields(part); len(parts) > 1 && isDelay(parts[0]) {
			return nil, fmt.Errorf("step %d: %q could be one delay or several; put a comma between steps, and no space inside one", i+1, part)
		}
		delays = append(delays, delay)
	}
	return delays, nil
}

func isDelay(text string) bool {
	_, err := span.Parse(text)
	return err == nil
}

func parseExponential(text string) (Backoff, error) {
	text, opened := strings.CutPrefix(text, "(")
	text, closed := strings.CutSuffix(text, ")")
	if !opened || !closed {
		return nil, errors.New("the fields go in brackets, as in " + exponentialForm)
	}
	var e Exponential
	seen := map[string]bool{}
	for field := range strings.SplitSeq(strings.TrimSuffix(text, ","), ",") {
		name, value, _ := strings.Cut(field, "=")
		var err error
		switch name {
		case "initial":
			e.Initial, err = span.Parse(value)
		case "multiplier":
			e.Multiplier, err = strconv.ParseFloat(value, 64)
		case "max":
			e.Max, err = span.Parse(value)
		case "retries":
			e.Retries, err = strconv.Atoi(value)
		default:
			err = errors.New("no such field; the form is " + exponentialForm)
		}
		if seen[name] {
			err = errors.New("is given twice")
		}
		if err != nil {
			return nil, fmt.Errorf("%.40q: %w", field, err)
		}
		seen[name] = true
	}
	return e, nil
}

func (s steps) String() string {
	parts := make([]string, len(s))
	for i, delay := range s {
		parts[i] = span.Format(delay)
	}
	return cmp.Or(strings.Join(parts, ","), "never")
}

func (s steps) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// String implements [Backoff].
func (e Exponential) String() string {
	limit := ""
	if e.Max != 0 {
		limit = ",max=" + span.Format(e.Max)
	}
	return fmt.Sprintf("exponential(initial=%s,multiplier=%v%s,retries=%d)", span.Format(e.Initial), e.multiplier(), limit, e.Retries)
}

// MarshalText implements [encoding.TextMarshaler].
func (e Exponential) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// Schedule is a [Backoff] that can be filled from text: by flag.TextVar, or as a field of
// your own configuration. Its zero value counts as unset.
type Schedule struct{ backoff Backoff }

// Delay implements [Backoff].
func (s Schedule) Delay(n int) (time.Duration, bool) { return orDefault(s.backoff).Delay(n) }

// Validate implements [Backoff].
func (s Schedule) Validate() error { return nil }

// String implements [Backoff].
func (s Schedule) String() string {
	if s.backoff == nil {
		return ""
	}
	return s.backoff.String()
}

// MarshalText implements [encoding.TextMarshaler].
func (s Schedule) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler]. Blank text leaves the schedule unset.
func (s *Schedule) UnmarshalText(text []byte) (err error) {
	if s.backoff = nil; strings.TrimSpace(string(text)) != "" {
		s.backoff, err = Parse(string(text))
	}
	return err
}

// UnmarshalJSON reads the text form, or a list of delays.
func (s *Schedule) UnmarshalJSON(data []byte) error { return setting.FromJSON(data, s.UnmarshalYAML) }

// UnmarshalYAML is [Schedule.UnmarshalJSON] for the YAML libraries.
func (s *Schedule) UnmarshalYAML(decode func(any) error) error {
	var text setting.Scalar
	if decode(&text) == nil {
		return s.UnmarshalText([]byte(text))
	}
	var list []setting.Scalar
	if decode(&list) != nil {
		return errors.New("a backoff is delays such as [1s, 5m], never, or " + exponentialForm)
	}
	delays := make([]string, len(list))
	for i, delay := range list {
		delays[i] = string(delay)
	}
	return s.UnmarshalText([]byte(cmp.Or(strings.Join(delays, ","), "never")))
}

func isUnset(b Backoff) bool { return b == nil || b.String() == "" }

func orDefault(b Backoff) Backoff {
	if isUnset(b) {
		return defaultBackoff
	}
	return b
}
