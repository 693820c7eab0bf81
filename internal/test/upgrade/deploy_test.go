package upgrade

import (
	"cmp"
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testpond"
)

// Each order fails twice and then succeeds, so its calls pass between the releases.
var failingTwice = []string{"-failures=2", "-backoff=50ms,100ms"}

// sendWave sends 40 new orders, each some number of times, and returns their UUIDs.
func (d *deployment) sendWave(copies int) (ids []string) {
	var all []amqp091.Publishing
	for range 40 {
		id := watermill.NewShortUUID()
		ids, all = append(ids, id), append(all, slices.Repeat([]amqp091.Publishing{order(id)}, copies)...)
	}
	d.send(all...)
	return ids
}

// shareRetries has waves handled until each instance has taken a retry of the other's.
func (d *deployment) shareRetries(a, b *instance, copies int) (ids []string) {
	for deadline := time.Now().Add(testpond.Patience); !tookARetry(a, b) || !tookARetry(b, a); {
		require.True(d.t, time.Now().Before(deadline), "each instance takes a retry of the other's")
		ids = append(ids, d.sendWave(copies)...)
		require.Eventually(d.t, func() bool { return len(a.seen("handled"))+len(b.seen("handled")) >= len(ids) }, testpond.Patience, testpond.Tick)
	}
	return ids
}

// tookARetry reports whether an instance was called for a retry that the other had scheduled.
func tookARetry(in, other *instance) bool {
	retried := other.seen("retried")
	return slices.ContainsFunc(in.seen("call"), func(call event) bool {
		return slices.ContainsFunc(retried, func(e event) bool { return e.UUID == call.UUID && e.Retry+1 == call.Retry })
	})
}

// sendUntilCalled returns while an instance is at work. It may take several waves, since the
// first release fetches nothing while it waits for a new tier to age.
func (d *deployment) sendUntilCalled(in *instance, copies int) (ids []string) {
	calls, deadline := len(in.seen("call")), time.Now().Add(testpond.Patience)
	for nextWave := time.Now(); len(in.seen("call")) == calls; time.Sleep(time.Millisecond) {
		require.True(d.t, time.Now().Before(deadline), "%s is called", in.cmd)
		if time.Now().After(nextWave) {
			ids, nextWave = append(ids, d.sendWave(copies)...), time.Now().Add(time.Second)
		}
	}
	return ids
}

// drain waits until done is true and no message is left to run, and stops the last instance.
func (d *deployment) drain(last *instance, done func() bool) {
	d.t.Helper()
	isEmpty := func() bool {
		status, err := d.client.Status(d.t.Context(), "orders")
		return err == nil && len(status.Ladder)+status.Queues[0].Messages+status.Queues[0].Waiting()+status.Queues[0].Suspects.Messages == 0
	}
	require.Eventually(d.t, done, testpond.Patience, 5*testpond.Tick, "every order is handled")
	require.Eventually(d.t, isEmpty, testpond.Patience, 20*testpond.Tick, "nothing is left")
	last.stop()
}

func TestARollingDeployLosesAndRepeatsNothing(t *testing.T) {
	for name, c := range map[string]struct {
		flags  []string
		copies int
	}{
		"classic, with no dedup": {[]string{"-type=classic"}, 1},
		"quorum, with jitter":    {[]string{"-jitter=0.2"}, 1},
		"each sent twice, Redis": {[]string{"-store=redis", byContent}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDeployment(t)
			flags := slices.Concat(failingTwice, c.flags)
			old, current := d.start(first, flags...), d.start(today, flags...)
			both := func(kind string) []event { return slices.Concat(old.seen(kind), current.seen(kind)) }
			malformed := order("malformed")
			malformed.Body = []byte("malformed")
			d.send(malformed)
			sent := d.shareRetries(old, current, c.copies)
			sent = append(sent, d.sendUntilCalled(old, c.copies)...)
			old.stop()
			d.drain(current, func() bool { return len(both("handled"))+len(both("duplicate")) >= c.copies*len(sent) })

			assert.ElementsMatch(t, sent, uuids(both("handled")))
			if c.copies == 1 {
				assert.Equal(t, 2*len(sent), len(both("retried")))
				// A call that fails during a stop spends no retry, and is made again.
				assert.LessOrEqual(t, len(both("call")), 3*len(sent)+1+len(old.seen("interrupted")))
			}
			content := map[string]string{}
			for _, call := range both("call") {
				content[call.UUID] = cmp.Or(content[call.UUID], call.Content)
				require.Equal(t, content[call.UUID], call.Content)
			}
			parked := d.parked()
			require.Len(t, parked, 1)
			assert.Equal(t, "malformed", parked[0].UUID)
		})
	}
}

func TestTheInboxChargesOnceWhileInstancesOfBothReleasesAreKilled(t *testing.T) {
	d := newDeployment(t)
	flags := append([]string{"-store=inbox", byContent}, failingTwice...)
	old, killed := d.start(first, flags...), d.start(today, flags...)
	sent := d.shareRetries(old, killed, 2)
	sent = append(sent, d.sendUntilCalled(killed, 2)...)
	killed.kill()
	current := d.start(today, flags...)
	sent = append(sent, d.sendUntilCalled(old, 2)...)
	old.kill()
	d.drain(current, func() bool { return len(d.query("SELECT DISTINCT uuid FROM charges")) == len(sent) })

	assert.ElementsMatch(t, sent, d.query("SELECT uuid FROM charges"))
	assert.Empty(t, d.parked())
}
