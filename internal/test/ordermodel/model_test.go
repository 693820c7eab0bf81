package ordermodel

import (
	"cmp"
	"context"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/order"
)

func TestOrderAgainstAModel(t *testing.T) {
	seeds, err := strconv.ParseUint(cmp.Or(os.Getenv("MILLPOND_MODEL_SEEDS"), "60"), 10, 64)
	require.NoError(t, err, "MILLPOND_MODEL_SEEDS")
	for seed := range seeds {
		t.Run(strconv.FormatUint(seed, 10), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { newWorld(t, seed).run() })
		})
	}
}

func (w *world) run() {
	w.after(0, func() {
		for place := range w.instances {
			w.start(place)
		}
	})
	names := []string{"a", "b", "c", "d", "e", ""}[:1+w.intN(6)]
	for range 30 {
		w.after(w.upTo(pick(w, 10*ms, time.Second)), func() {
			for range pick(w, 0, 1, 1, 3, 15) {
				w.publish(stored{job: w.newJob(pick(w, names...))})
			}
		})
		w.after(w.upTo(200*ms), w.disturb)
	}
	time.Sleep(w.upTo(5 * time.Second))
	w.finish()
}

// finish ends the faults, and checks that everything is handled and nothing is left behind.
func (w *world) finish() {
	w.after(0, func() { w.calm, w.onStep = true, nil })
	w.settle()
	w.after(0, func() {
		w.checkEnd()
		w.over = true
		for _, in := range w.instances {
			if in != nil {
				in.deploy()
			}
		}
	})
	stopped := time.Now()
	if w.running.Wait(); time.Since(stopped) >= drainTimeout {
		w.after(0, func() { w.failf("an idle instance took %s to stop", time.Since(stopped)) })
	}
	time.Sleep(time.Hour) // for the calls that dead instances left, and the timers that watch them
	w.after(0, w.report)
}

// after waits, and then acts under the lock.
func (w *world) after(wait time.Duration, act func()) {
	time.Sleep(wait)
	defer w.lock()()
	act()
}

// disturb needs the lock.
func (w *world) disturb() {
	in := pick(w, w.instances[:]...)
	if w.owner != nil && w.chance(0.8) {
		in = w.owner.instance
	}
	switch n := w.intN(30); {
	case n < 2:
		in.deploy()
	case n == 2:
		w.pause(in)
	case n < 6:
		w.replay(pick(w, 0.5, 1))
	case n == 6:
		pick(w, w.purge, w.skip)()
	case !w.faulty:
	case n == 7:
		in.crash()
	case n == 8:
		in.brokerDownUntil = time.Now().Add(w.upTo(pick(w, 0, 8*time.Second)))
		in.loseChannel()
	case n == 9:
		w.cutFromStore(in)
	case n == 10:
		w.cutFromStore(in)
		in.loseChannel()
	case n == 11:
		w.cutFromStore(w.instances[:]...)
	case n < 14 && w.forgets:
		w.forget()
	case n == 14 && w.chance(0.3):
		w.cutRepeatedly()
	}
}

// cutRepeatedly cuts off each owner in turn, more often than a queue lets a message be returned.
func (w *world) cutRepeatedly() {
	upFor := 200*ms + w.upTo(pick(w, 300*ms, 2*time.Second))
	w.waiting++
	w.running.Go(func() {
		for range 2 * deliveryLimit {
			w.after(upFor, func() {
				if w.owner != nil {
					w.mayRepeat = true
					w.owner.lose(0)
				}
			})
		}
		w.after(0, func() { w.waiting-- })
	})
}

func (w *world) pause(in *instance) {
	in.logf("is paused")
	w.waiting++
	w.running.Go(func() {
		_ = in.policies.Pause(handlerName)
		time.Sleep(w.upTo(8 * time.Second))
		_ = in.policies.Resume(handlerName)
		w.after(0, func() { in.logf("is resumed"); w.waiting-- })
	})
}

func (w *world) cutFromStore(instances ...*instance) {
	outage := w.upTo(pick(w, time.Second, 6*time.Second, 6*time.Second, 2*lostAfter))
	for _, in := range instances {
		in.logf("IS CUT FROM THE STORE for %s", outage)
		in.storeDownUntil = time.Now().Add(outage)
	}
	w.mayRepeat = true // a stop may have to leave its acks unsent
}

// forget flushes the order store or rolls it back. Order may then be lost, but no message.
func (w *world) forget() {
	lose := pick(w, w.backUp(), func() { w.orders = order.NewMemoryStore() })
	w.waiting++
	w.running.Go(func() {
		w.after(w.upTo(3*time.Second), func() {
			w.logf("THE STORE FORGETS")
			lose()
			w.storeForgot = true
			w.waiting--
		})
	})
}

// settle replays dead letters until the broker is empty, and then waits for the books to be deleted.
func (w *world) settle() {
	busy := func(c *channel) bool {
		return slices.ContainsFunc(c.consumers, func(c *consumer) bool { return len(c.unacked) > 0 })
	}
	w.await("the broker still has messages", 6*lostAfter, func() bool {
		if w.waiting+len(w.returned)+len(w.ready) > 0 || slices.ContainsFunc(w.channels, busy) {
			return false
		}
		empty := len(w.parked) == 0
		w.skipMissing()
		w.replay(1)
		return empty
	})
	if w.forgets || w.vanishes { // a key that awaits a lost message finds out only from its next one
		return
	}
	w.await("the store still has a book", 4*lostAfter+backlogTTL, func() bool {
		records, _ := w.orders.Load(context.Background(), queueName)
		for name := range records {
			if strings.HasPrefix(name, "key:") {
				return false
			}
		}
		return true
	})
}

// await fails once no job has made progress for the limit.
func (w *world) await(complaint string, limit time.Duration, condition func() bool) {
	w.after(0, func() { w.progressed = time.Now() })
	for done := false; !done; {
		w.after(2*time.Second, func() {
			if done = w.failure != "" || condition(); !done && time.Since(w.progressed) > limit {
				w.failf("%s, and no job has made progress for %s", complaint, limit)
			}
		})
	}
}
