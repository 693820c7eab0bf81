package span

import (
	"fmt"
	"strings"
	"time"
)

var momentLayouts = []string{time.RFC3339, "2006-01-02 15:04:05Z07:00", time.DateTime, time.DateOnly, "2006-01-02 15:04", "2006-01-02T15:04:05", "2006-01-02T15:04"}

// ParseMoment reads a time, or how long before now it was: "90m", "2 hours ago". A time with no
// zone is in now's. Call it once for a count and the job that follows, so that both cover the same messages.
func ParseMoment(text string, now time.Time) (time.Time, error) {
	plain := strings.ToUpper(strings.Join(strings.Fields(text), " "))
	for _, layout := range momentLayouts {
		if t, err := time.ParseInLocation(layout, plain, now.Location()); err == nil && !t.IsZero() {
			return t, nil
		}
	}
	ago, err := Parse(strings.TrimSuffix(plain, "AGO"))
	if err != nil || ago < 0 {
		return time.Time{}, fmt.Errorf("%.40q is not a time; write how long ago, such as 90m or 2 hours, or a time such as 2006-01-02 15:04", text)
	}
	return now.Add(-ago), nil
}
