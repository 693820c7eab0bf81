package limit

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestARateIsReadAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]string{
		"50/s": "50/s", " 50 / Second ": "50/s", "50 per sec": "50/s", "1,000/min": "1000/m", "10_000/hour": "10000/h",
		"10 per\u00a05 minutes": "10/5m", "0.5/s": "0.5/s", "100/day": "100/24h", "5/100ms": "5/100ms", "off": "none", "0": "none", "": "",
	} {
		var rate, again Rate
		require.NoError(t, rate.UnmarshalText([]byte(text)), text)
		assert.Equal(t, want, rate.String(), text)
		require.NoError(t, again.UnmarshalText([]byte(want)))
		assert.Equal(t, rate, again)
	}
	for _, text := range []string{"50", "fast", "0/s", "-1/s", "1,5/s", "50/", "50/0s", "50/fortnight"} {
		assert.ErrorContains(t, new(Rate).UnmarshalText([]byte(text)), "such as 50/s", text)
	}
	assert.ErrorContains(t, new(Rate).UnmarshalText([]byte("1.000/h")), "thousands with no dot")
}

func TestAConfigIsReadOverWhatIsSetAndInherits(t *testing.T) {
	parent := Config{Rate: Per(100, time.Second), Burst: 50, Key: ByRoutingKey}
	for text, want := range map[string]Config{
		`"5/s"`: {Rate: Per(5, time.Second), Key: ByRoutingKey},
		`"off"`: {Rate: Unlimited, Key: ByRoutingKey},
		`{"burst": "7", "key": "Header: tenant"}`: {Rate: parent.Rate, Burst: 7, Key: ByHeader("tenant")},
		`{"rate": "1/m", "key": "none"}`:          {Rate: Per(1, time.Minute), Key: NoKey},
	} {
		got := parent
		require.NoError(t, json.Unmarshal([]byte(text), &got), text)
		assert.Equal(t, want, got, text)
	}
}

func TestABadConfigIsRefused(t *testing.T) {
	for cause, config := range map[string]Config{
		"Limit.Rate is 0 in 1s":   {Rate: Per(0, time.Second)},
		"Limit.Rate is 50 in 0s":  {Rate: Per(50, 0)},
		"Limit.Rate is 50 in 1ns": {Rate: Per(50, 1)},
		"Limit.Burst is -1":       {Rate: Per(1, time.Second), Burst: -1},
		"Limit.Key is ByHeader":   {Rate: Per(1, time.Second), Key: ByHeader(" ")},
	} {
		_, err := New(config)
		assert.ErrorContains(t, err, cause)
	}
}

// NewLocalStore is for the test of both stores.
var NewLocalStore = newLocalStore
