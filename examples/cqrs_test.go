package examples

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestCQRS(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	p := start(t, []string{"AMQP_URL=" + url}, "cqrs", "-speed=100")
	p.await(2, "handling", "SendEmail")
	p.await(4, "handling", "Reports")
	p.interrupt()

	const second = time.Second / 100
	assertSchedule(t, p.logged("handling", "BookRoom"), second, 1)
	assertSchedule(t, p.logged("handling", "SendEmail"), second, 60)
	assertSchedule(t, p.logged("handling", "Reports"), second, 5, 10, 20)
	assert.Zero(t, testenv.Depth(t, url, "bookings_SendEmail.dlq"))
	for _, tier := range []string{"commands.retry.10ms", "bookings_SendEmail.retry.600ms", "bookings_Reports.retry.200ms"} {
		assert.Zero(t, testenv.Depth(t, url, tier), "%s comes from that handler's own policy", tier)
	}
}
