package rabbitmq

import (
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// ledger follows the broker's rules for acks, and knows which tags may be acked.
type ledger struct {
	amqp091.Acknowledger
	t *testing.T

	mu      sync.Mutex
	unacked map[uint64]bool // true once settled
	frames  int
}

func (l *ledger) Ack(tag uint64, multiple bool) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.frames++
	assert.Contains(l.t, l.unacked, tag, "an unknown tag closes the channel")
	for other, settled := range l.unacked {
		if other == tag || multiple && other < tag {
			assert.True(l.t, settled, "tag %d was acked while in hand", other)
			delete(l.unacked, other)
		}
	}
	return nil
}

func (l *ledger) set(tag uint64, settled bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unacked[tag] = settled
}

func TestAckerAcksExactlyWhatIsSettledInFewerFrames(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(3, 3))
		const total, stuck = 5000, 4000
		broker := &ledger{t: t, unacked: map[uint64]bool{}}
		a := &acker{channel: broker, spare: 64}
		var handlers sync.WaitGroup
		for tag := uint64(1); tag <= total; tag++ {
			broker.set(tag, false)
			a.track(tag)
			if work := time.Duration(random.IntN(500)) * time.Microsecond; tag != stuck {
				handlers.Go(func() {
					time.Sleep(work)
					broker.set(tag, true)
					a.ack(tag)
				})
			}
			time.Sleep(20 * time.Microsecond)
		}
		handlers.Wait()
		time.Sleep(2 * ackLinger)
		synctest.Wait()

		require.Equal(t, map[uint64]bool{stuck: false}, broker.unacked, "a slow message holds back no other")
		assert.Less(t, broker.frames, (total-stuck)+stuck/4)
	})
}

func TestALoneAckDoesNotWait(t *testing.T) {
	broker := &ledger{t: t, unacked: map[uint64]bool{1: true}}
	a := &acker{channel: broker, spare: 64}
	a.track(1)
	a.ack(1)
	assert.Empty(t, broker.unacked)
}
