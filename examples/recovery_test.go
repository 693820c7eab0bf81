package examples

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

var recoveryKeys = map[string]string{"payment.due": "payments", "parcel.eu.sent": "shipping"}

func startRecovery(t *testing.T, then string) (p *program, url string) {
	t.Parallel()
	url = testenv.AMQPURL(t)
	return start(t, []string{"AMQP_URL=" + url}, "recovery", "-speed=50", "-then="+then), url
}

func assertFiveCalls(t *testing.T, calls []line) {
	t.Helper()
	assertSchedule(t, calls, time.Second/50, 2, 4, 8, 10)
}

func TestRecoveryRejects(t *testing.T) {
	p, url := startRecovery(t, "reject:events.dead")
	first, second := testenv.Take(t, url, "rejected"), testenv.Take(t, url, "rejected")
	p.interrupt()

	assert.ElementsMatch(t, []string{"payment.due", "parcel.eu.sent"}, []string{first.RoutingKey, second.RoutingKey})
	for key, queue := range recoveryKeys {
		assertFiveCalls(t, p.logged("calling", key))
		assert.Zero(t, testenv.Depth(t, url, queue+".dlq"))
	}
}

func TestRecoveryRequeues(t *testing.T) {
	p, url := startRecovery(t, "requeue")
	for key := range recoveryKeys {
		calls := p.await(10, "calling", key)
		assertFiveCalls(t, calls[:5])
		assertFiveCalls(t, calls[5:10])
	}
	p.interrupt()
	assert.Zero(t, testenv.Depth(t, url, "rejected"))
	assert.Empty(t, p.logged("reviewing"))
}

func TestRecoveryRepublishes(t *testing.T) {
	p, url := startRecovery(t, "republish:errors")
	p.await(2, "reviewing")
	p.interrupt()

	for key, handler := range recoveryKeys {
		assertFiveCalls(t, p.logged("calling", key))
		if reviews := p.logged("reviewing", key); assert.Len(t, reviews, 1) {
			assert.Equal(t, handler, reviews[0].Handler)
			assert.Equal(t, "the partner is down", reviews[0].Reason)
		}
	}
	assert.Zero(t, testenv.Depth(t, url, "rejected"))
}
