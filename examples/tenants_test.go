package examples

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestTenants(t *testing.T) {
	t.Parallel()
	p := start(t, []string{"AMQP_URL=" + testenv.AMQPURL(t), "REDIS_URL=" + testenv.RedisURL(t)}, "tenants")
	p.await(41, "calling")
	p.interrupt()

	assert.Less(t, slices.Index(items(p.logged("calling")), "corner shop"), 35, "it was sent last")
	acme := p.logged("calling", "acme")
	assert.Len(t, acme, 40)
	assert.Greater(t, acme[39].Time.Sub(acme[0].Time), 3500*time.Millisecond)
}
