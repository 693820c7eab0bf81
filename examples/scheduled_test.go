package examples

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestScheduled(t *testing.T) {
	t.Parallel()
	p := start(t, []string{"AMQP_URL=" + testenv.AMQPURL(t)}, "scheduled", "-speed=50")
	p.await(3, "pushing")
	p.interrupt()

	pushes := p.logged("pushing")
	require.Equal(t, []string{"your driver is near", "your driver is here", "rate your ride"}, items(pushes), "the reverse of the order sent")
	for i, delay := range []time.Duration{10 * time.Second, 2 * time.Minute, 5 * time.Minute} {
		sent := p.logged("scheduling", pushes[i].Item)[0]
		assert.GreaterOrEqual(t, pushes[i].Time.Sub(sent.Time), delay/50, sent.Item)
	}
}
