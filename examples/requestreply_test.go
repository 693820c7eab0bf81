package examples

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

func TestRequestReply(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	proxy := testenv.NewProxy(t, url)
	p := start(t, []string{"AMQP_URL=" + proxy.URL()}, "requestreply", "-speed=2")
	p.await(1, "quoted", "tea")

	const second = time.Second / 2
	assertSchedule(t, p.logged("pricing", "slow"), second)
	assertSchedule(t, p.logged("pricing", "flaky"), second, 1)
	assertSchedule(t, p.logged("pricing", "broken"), second, 1, 2)
	assertSchedule(t, p.logged("pricing", "unknown"), second)
	assert.Equal(t, []string{"flaky", "tea"}, items(p.logged("quoted")), "a failure that a retry mends is no answer")
	failures := p.logged("no quote")
	require.Equal(t, []string{"slow", "broken", "unknown"}, items(failures))
	assert.Contains(t, failures[0].Reason, "reply timeout")
	assert.Equal(t, "the price list is down", failures[1].Reason)
	assert.True(t, failures[1].Time.After(p.logged("pricing", "broken")[2].Time), "the answer came before the last retry")
	assert.Equal(t, "no such item", failures[2].Reason)
	assert.Empty(t, p.logged("cannot send a reply"))

	require.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.Equal(c, 3, proxy.Open(), "one connection each to declare, to publish and to read requests")
	}, testpond.Patience, 5*testpond.Tick)
	var queues []struct{ Name string }
	testenv.Management(t, http.MethodGet, "/api/queues/"+testenv.VHost(url), nil, &queues)
	require.NotEmpty(t, queues)
	for _, queue := range queues {
		assert.False(t, strings.HasPrefix(queue.Name, "replies."), "%s is left", queue.Name)
	}
	p.interrupt()
	assert.Equal(t, 2, testenv.Depth(t, url, "quotes.dlq"), "the two that failed, and no reply")
	assert.Zero(t, testenv.Depth(t, url, "quotes"))
}
