package confirm

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
)

func TestAStalledDestinationGetsOneMessageAtATimeUntilItAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var routes stalledRoutes
		routes.add(destination{routingKey: "stalled"})
		answers := make(chan error)
		var probes, passed atomic.Int32
		for _, key := range []string{"stalled", "stalled", "stalled", "stalled", "healthy"} {
			go func() {
				err := routes.resolve(t.Context(), []*request{{Message: &Message{RoutingKey: key}}}, func(*request) error {
					probes.Add(1)
					return <-answers
				})
				if err == nil {
					passed.Add(1)
				}
			}()
		}
		probesAndPassed := func() []int32 {
			synctest.Wait()
			return []int32{probes.Load(), passed.Load()}
		}

		assert.Equal(t, []int32{1, 1}, probesAndPassed())
		answers <- errors.New("no answer")
		assert.Equal(t, []int32{2, 1}, probesAndPassed())
		answers <- nil
		assert.Equal(t, []int32{2, 4}, probesAndPassed())
	})
}
