package deadletter_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

func testConsumerTimeout(t *testing.T, broker *testenv.RabbitMQ) {
	broker.Ctl("eval", "application:set_env([{rabbit, [{consumer_timeout, 1500}, {channel_tick_interval, 100}]}]).")
	const all, matching = 90, 60
	billing := deadletter.Filter{Handler: "billing"}
	// Each case is slow from the time that this many have been sent.
	for name, after := range map[string]int{"on its first message": 1, "in the middle of a batch": 20, "on its last page": matching, "by its rate": 0} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			y := newYardOn(t, broker.URL())
			y.park(all)
			options := deadletter.ReplayOptions{Rate: 10}
			if after > 0 {
				options = deadletter.ReplayOptions{OnProgress: func(p deadletter.Progress) {
					if p.Done >= after { // sent, and not yet removed
						y.awaitNoConsumers(y.dlq)
					}
				}}
			}
			first, err := y.source().Replay(t.Context(), billing, options)
			assert.ErrorContains(t, err, "consumer timeout")
			y.awaitDepth(y.dlq, all-first.Done)

			for range 10 { // a busy machine can meet so short a timeout again
				if _, err = y.source().Replay(t.Context(), billing, deadletter.ReplayOptions{}); err == nil {
					break
				}
			}
			require.NoError(t, err)
			y.awaitDepth(y.dlq, all-matching)
			y.awaitDepth(y.queue, matching)
			ch := testenv.Channel(t, y.url)
			var want, got []string
			for i := range all {
				if i%3 > 0 {
					d, _, err := ch.Get(y.queue, true)
					require.NoError(t, err)
					want, got = append(want, fmt.Sprint(i)), append(got, string(d.Body))
				}
			}
			assert.ElementsMatch(t, want, got)
		})
	}
}
