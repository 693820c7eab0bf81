// Package setting reads policies from JSON and YAML.
package setting

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/span"
)

// IsOff reports whether text is one of the ways to switch something off.
func IsOff(text string) bool {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "off", "none", "never", "no", "false", "0":
		return true
	}
	return false
}

// Scalar is a string, number or boolean as it was written.
type Scalar string

// UnmarshalJSON implements [json.Unmarshaler].
func (s *Scalar) UnmarshalJSON(data []byte) error {
	if strings.ContainsRune(`"[{n`, rune(data[0])) {
		return json.Unmarshal(data, (*string)(s))
	}
	*s = Scalar(data)
	return nil
}

// SaysOff reports whether the whole of what decode reads is an "off", as in "brake: off".
func SaysOff(decode func(any) error) bool {
	var text Scalar
	return decode(&text) == nil && IsOff(string(text))
}

// Off is a field that only code can set, and a file can switch off.
type Off bool

// UnmarshalYAML takes an "off" or an empty list.
func (o *Off) UnmarshalYAML(decode func(any) error) error {
	var list []any
	if *o = Off(SaysOff(decode) || decode(&list) == nil && len(list) == 0); !*o {
		return errors.New(`a store, an inbox or rules are set in code; a file can only say "none"`)
	}
	return nil
}

// UnmarshalJSON implements [json.Unmarshaler].
func (o *Off) UnmarshalJSON(data []byte) error { return FromJSON(data, o.UnmarshalYAML) }

// FromJSON gives JSON to an UnmarshalYAML method. A null changes nothing, as in YAML.
func FromJSON(data []byte, unmarshalYAML func(decode func(any) error) error) error {
	if string(data) == "null" {
		return nil
	}
	return unmarshalYAML(func(into any) error { return json.Unmarshal(data, into) })
}

// Optional is a number that a file can leave out, set, or switch off with a zero or a word.
type Optional[T int | float64 | time.Duration] struct {
	value T
	off   bool
}

// Get returns the number: zero if it was left out, and off if it was switched off.
func (o Optional[T]) Get(off T) T {
	if o.off {
		return off
	}
	return o.value
}

// UnmarshalText implements [encoding.TextUnmarshaler]. Blank text leaves the number out.
func (o *Optional[T]) UnmarshalText(data []byte) (err error) {
	text := strings.TrimSpace(string(data))
	if *o = (Optional[T]{off: IsOff(text)}); o.off || text == "" {
		return nil
	}
	switch value := any(&o.value).(type) {
	case *time.Duration:
		*value, err = span.Parse(text)
	case *float64:
		*value, err = parseFraction(text)
	case *int:
		*value, err = parseWhole(text)
	}
	o.off = o.value == 0
	return err
}

// UnmarshalJSON also takes the nanoseconds that encoding/json writes for a duration.
func (o *Optional[T]) UnmarshalJSON(data []byte) error {
	var text Scalar
	if err := json.Unmarshal(data, &text); err != nil {
		return err
	}
	if _, isDuration := any(o.value).(time.Duration); isDuration && json.Unmarshal(data, new(uint64)) == nil && text != "" {
		text += "ns"
	}
	return o.UnmarshalText([]byte(text))
}

func parseFraction(text string) (float64, error) {
	number, isPercent := strings.CutSuffix(text, "%")
	value, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil {
		return 0, fmt.Errorf("%.40q is not a fraction; write one such as 0.2 or 20%%, or off", text)
	}
	if isPercent {
		value /= 100
	}
	return value, nil
}

func parseWhole(text string) (int, error) {
	value, err := strconv.ParseFloat(text, 64) // some programs write 20 as 20.0
	if err != nil || value != float64(int32(value)) {
		return 0, fmt.Errorf("%.40q is not a count; write a whole number, or off", text)
	}
	return int(value), nil
}
