package span

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAMomentIsReadAsPeopleTypeIt(t *testing.T) {
	now := time.Date(2026, 1, 31, 12, 0, 0, 0, time.FixedZone("", 3600))
	for text, ago := range map[string]time.Duration{
		"90 minutes": 90 * time.Minute, " 2 Hours ago ": 2 * time.Hour, "1 hour and 30 mins": 90 * time.Minute, "1 day, 2 hrs": 26 * time.Hour,
		"1.5d": 36 * time.Hour, "1d12h": 36 * time.Hour, "2 weeks": 14 * Day, "500ms": 500 * time.Millisecond, "45\u00a0secs": 45 * time.Second,
		" 2026-01-31 09:00 ": 3 * time.Hour, "2026-01-31t09:00:00z": 2 * time.Hour, "2026-01-31": 12 * time.Hour,
	} {
		got, err := ParseMoment(text, now)
		assert.NoError(t, err)
		assert.Equal(t, ago, now.Sub(got), text)
	}
	for _, text := range []string{"", "ago", "90", "2 months", "-1h", "1,5 hours", "01/02/2026", "999999999 weeks", "1000000000000001d"} {
		_, err := ParseMoment(text, now)
		assert.ErrorContains(t, err, "is not a time", text)
	}
}
