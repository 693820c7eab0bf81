package retry_test

import (
	"flag"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/retry"
)

const year = 366 * 24 * time.Hour

func delays(b retry.Backoff) []time.Duration {
	var all []time.Duration
	for delay, ok := b.Delay(1); ok; delay, ok = b.Delay(len(all) + 1) {
		all = append(all, delay)
	}
	return all
}

func TestExponentialNeverOverflowsShrinksOrPassesItsCap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		e := retry.Exponential{
			Initial:    time.Duration(1+random.Int64N(1<<random.IntN(35))) * time.Millisecond,
			Multiplier: 1 + math.Pow(10, random.Float64()*40-3),
			Retries:    1 + random.IntN(300),
		}
		limit := year
		if random.IntN(2) == 0 {
			limit = min(e.Initial*time.Duration(1+random.IntN(100)), year)
			e.Max = limit
		}
		require.NoError(t, e.Validate())
		all := delays(e)
		require.Len(t, all, e.Retries)
		require.Equal(t, e.Initial, all[0], "%v", e)
		for i, delay := range all {
			require.True(t, delay >= all[max(i-1, 0)] && delay <= limit && delay%time.Millisecond == 0, "%v: retry %d waits %v", e, i+1, delay)
		}
	}
}

func TestParseReadsWhatPeopleType(t *testing.T) {
	const s, m = time.Second, time.Minute
	for text, want := range map[string][]time.Duration{
		"5m,10m,15m,20m":        {5 * m, 10 * m, 15 * m, 20 * m},
		" 5 M ,\t1H30m,\r\n":    {5 * m, 90 * m},
		"1.5s,\u00a01d12h,0.5D": {1500 * time.Millisecond, 36 * time.Hour, 12 * time.Hour},
		"Never":                 nil,
		"Exponential( Initial = 2s, max=10s, retries=4 )":  {2 * s, 4 * s, 8 * s, 10 * s},
		"exponential(initial=1s,multiplier=1.1,retries=4)": {s, 1100 * time.Millisecond, 1210 * time.Millisecond, 1331 * time.Millisecond},
	} {
		backoff, err := retry.Parse(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, delays(backoff), text)
	}
}

func TestParseNamesTheBadPart(t *testing.T) {
	for text, want := range map[string]string{
		"":                                    "is empty",
		"5m,10":                               `step 2: "10" is not a delay`,
		"5m,,10m":                             `step 2: "" is not a delay`,
		"5m 10m":                              "put a comma between steps",
		"1s,-1s":                              "step 2 is -1s",
		"400d":                                "the longest delay is a year",
		"exponential":                         "brackets",
		"exponential(initial=1s,retires=3)":   `"retires=3": no such field`,
		"exponential(initial=1s,initial=2s)":  "given twice",
		"exponential(initial=1s,retries=two)": `"retries=two"`,
		"exponential(initial=1s,multiplier=nan,retries=1)":    "Multiplier is NaN",
		"exponential(initial=1s,multiplier=1.01,retries=500)": "more than 100 different delays",
	} {
		_, err := retry.Parse(text)
		assert.ErrorContains(t, err, want, text)
	}
}

func TestAnUnsetScheduleInherits(t *testing.T) {
	var schedule retry.Schedule
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.TextVar(&schedule, "backoff", retry.Schedule{}, "")
	parent := retry.Config{Backoff: retry.Steps(time.Hour)}
	assert.Equal(t, "1h", retry.Config{Backoff: schedule}.Or(parent).Backoff.String())

	require.NoError(t, flags.Parse([]string{"-backoff", "never"}))
	assert.Empty(t, retry.Config{Backoff: schedule}.Or(parent).Tiers())
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{"5m,10m", "never", "2d3h", "exponential(initial=1s,multiplier=1.5,max=1h,retries=5)"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		backoff, err := retry.Parse(text)
		if err != nil {
			return
		}
		again, err := retry.Parse(backoff.String())
		require.NoError(t, err)
		require.Equal(t, delays(backoff), delays(again))
	})
}
