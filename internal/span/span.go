// Package span writes and reads the delays that appear in queue names and policies, and the times in filters.
package span

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	// Day is 24 hours, whatever the calendar says.
	Day = 24 * time.Hour
	// Max is the longest delay: a year, leap day included.
	Max = 366 * Day
	// ShortPutOff is how long a message that is put off waits at first.
	ShortPutOff = time.Second
	// LongPutOff is how long it waits once that has happened several times in a row.
	LongPutOff = 10 * time.Second
)

// Format writes whole milliseconds with no zero parts: 5m, 1h30m, 1s500ms.
// Queue names hold the result, so it is a stored format.
func Format(d time.Duration) string {
	if d < time.Millisecond || d%time.Millisecond != 0 {
		return d.String()
	}
	var text []byte
	for _, unit := range []struct {
		size time.Duration
		name string
	}{{time.Hour, "h"}, {time.Minute, "m"}, {time.Second, "s"}, {time.Millisecond, "ms"}} {
		if d >= unit.size {
			text = append(strconv.AppendInt(text, int64(d/unit.size), 10), unit.name...)
			d %= unit.size
		}
	}
	return string(text)
}

var (
	// term is a number, its unit, and what joins it to the next.
	term  = regexp.MustCompile(`([0-9.]+) ?([a-z]+)(?:,? and |, )?`)
	units = map[string]string{
		"millisecond": "ms", "msec": "ms", "second": "s", "sec": "s", "minute": "m", "min": "m", "hour": "h", "hr": "h",
	}
	hoursIn = map[string]float64{"d": 24, "day": 24, "w": 7 * 24, "week": 7 * 24}
)

// Parse reads a Go duration, which may also have days and weeks, and units in words, as in
// "1 hour 30 minutes". Spaces and letter case don't matter.
func Parse(text string) (time.Duration, error) {
	plain := term.ReplaceAllStringFunc(strings.ToLower(strings.Join(strings.Fields(text), " ")), goTerm)
	d, err := time.ParseDuration(strings.ReplaceAll(plain, " ", ""))
	if err != nil {
		return 0, fmt.Errorf("%.40q is not a delay; write a number and a unit, such as 500ms, 30s, 5m, 1h or 2d", text)
	}
	return d, nil
}

// goTerm rewrites a [term] in a unit that Go knows.
func goTerm(text string) string {
	parts := term.FindStringSubmatch(text)
	number, unit := parts[1], parts[2]
	singular := unit
	if len(unit) > 2 {
		singular = strings.TrimSuffix(unit, "s")
	}
	if n, err := strconv.ParseFloat(number, 64); err == nil && hoursIn[singular] > 0 {
		return strconv.FormatFloat(n*hoursIn[singular], 'f', 9, 64) + "h"
	}
	return number + cmp.Or(units[singular], unit)
}

// Check says why d cannot be the TTL of a delay queue, in words that follow "… is ".
func Check(d time.Duration) error {
	switch {
	case d < time.Millisecond:
		return fmt.Errorf("%s; queue TTLs are whole milliseconds, use at least 1ms", d)
	case d > Max:
		return fmt.Errorf("%s; the longest delay is a year (%s)", d, Format(Max))
	case d%time.Millisecond != 0:
		return fmt.Errorf("%s; queue TTLs are whole milliseconds, use %s", d, Format(Ceil(d, time.Millisecond)))
	}
	return nil
}

// Ceil rounds d up to a multiple of step, because a delay is a lower bound.
func Ceil(d, step time.Duration) time.Duration {
	return (d + step - 1) / step * step
}
