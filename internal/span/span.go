// Package span writes and reads the delays that appear in queue names and policies.
package span

import (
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

var leadingDays = regexp.MustCompile(`^([0-9.]{1,8})d(.*)$`)

// Parse reads a Go duration, which may start with days. Spaces and letter case don't matter.
func Parse(text string) (time.Duration, error) {
	rest := strings.ToLower(strings.Join(strings.Fields(text), ""))
	if parts := leadingDays.FindStringSubmatch(rest); parts != nil {
		if days, err := strconv.ParseFloat(parts[1], 64); err == nil {
			rest = strconv.FormatFloat(days*24, 'f', 9, 64) + "h" + parts[2]
		}
	}
	d, err := time.ParseDuration(rest)
	if err != nil {
		return 0, fmt.Errorf("%.40q is not a delay; write a number and a unit, such as 500ms, 30s, 5m, 1h or 2d", text)
	}
	return d, nil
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
