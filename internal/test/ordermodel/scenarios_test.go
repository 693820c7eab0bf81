package ordermodel

import (
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
)

// These are turns of events that few seeds come upon. The model checks them as it does any run.

func scenario(t *testing.T, play func(w *world)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 0)
		w.setUp = setUp{slots: []int{1}, prefetches: []int{10}, withID: 1, network: ms, backlogsBeyond: 16}
		play(w)
		w.finish()
	})
}

// join starts an instance, and gives it time to take the queue if that is free.
func (w *world) join(place int) (in *instance) {
	w.after(0, func() { w.start(place); in = w.instances[place] })
	time.Sleep(time.Second)
	return in
}

func (w *world) send(key string, takes time.Duration, failures ...error) (j *job) {
	w.after(0, func() {
		j = w.newJob(key)
		j.takes, j.failures = takes, failures
		w.publish(stored{job: j})
	})
	return j
}

// on acts at the next step of this name.
func (w *world) on(step string, act func(*instance)) {
	w.after(0, func() {
		w.onStep = func(in *instance, name string) {
			if name == step {
				w.onStep = nil
				act(in)
			}
		}
	})
}

func (w *world) assertHandled(j *job, within time.Duration) {
	w.after(within, func() {
		if j.successes == 0 {
			w.failf("%s is not handled yet", j)
		}
	})
}

func TestAnOwnerThatCannotReachTheBrokerLetsGoOfItsLease(t *testing.T) {
	scenario(t, func(w *world) {
		w.on("calling Lease", func(in *instance) {
			in.brokerDownUntil = time.Now().Add(time.Minute)
			in.channel.lose(0)
		})
		w.join(0)
		w.join(1)
		w.assertHandled(w.send("a", 0), time.Second)
	})
}

func TestALostAnswerDoesNotHideThatAnotherHasOwnedTheQueue(t *testing.T) {
	scenario(t, func(w *world) {
		first := w.join(0)
		w.after(0, func() { first.brokerDownUntil = time.Now().Add(5 * time.Second); first.loseChannel() })
		second := w.join(1)
		time.Sleep(4 * time.Second)
		w.send("a", 0, retry.Snooze(20*time.Second))
		w.after(10*time.Second, func() {
			w.over = true
			second.deploy()
		})
		w.after(10*ms, func() { first.losesAnswer = true })
		time.Sleep(5 * time.Second)
		w.send("a", 0)
	})
}

func TestAnOwnerWhoseLeaseIsTakenLetsGoOfTheMessagesThatAwaitTheirTurn(t *testing.T) {
	scenario(t, func(w *world) {
		w.join(0)
		w.send("a", 0, retry.Snooze(200*ms))
		w.send("a", 0)
		w.after(100*ms, func() {
			w.mayRepeat, w.storeForgot, w.forgets = true, true, true
			w.orders = order.NewMemoryStore()
			_, _, _ = w.orders.Lease(t.Context(), queueName, "another", time.Second)
			w.instances[0].channel.live.prefetch = 0 // so that the first does not come back
		})
	})
}

func TestAStandbyLeavesTheOwnerToRefillAFlushedStore(t *testing.T) {
	scenario(t, func(w *world) {
		w.named = true
		w.join(0)
		w.send("a", 0, retry.Snooze(20*time.Second))
		time.Sleep(time.Second)
		w.join(1)
		for range 10 {
			w.after(1100*ms, func() { w.orders = order.NewMemoryStore() })
			w.send("a", 0)
		}
	})
}

func TestAnInstanceThatStartsWhileTheStoreIsDownFetchesNothingFromAnOrderedQueue(t *testing.T) {
	scenario(t, func(w *world) {
		w.named = true
		first := w.join(0)
		for range 5 {
			w.send("a", time.Second)
		}
		w.after(1500*ms, func() { w.over = true; first.crash() })
		w.after(time.Second, func() {
			w.start(1)
			w.instances[1].storeDownUntil = time.Now().Add(5 * time.Second)
		})
	})
}

func TestAFirstMessageThatAnOutageHeldUpIsNotTakenForLost(t *testing.T) {
	scenario(t, func(w *world) {
		in := w.join(0)
		w.on("returning", func(*instance) { in.storeDownUntil = time.Now().Add(3 * lostAfter) })
		w.send("a", 0, retry.Snooze(2*lostAfter))
		time.Sleep(3*lostAfter + time.Second)
		w.send("a", 0)
	})
}

func TestACallIsCancelledBeforeItsLeaseEndsThoughTheStoreHangs(t *testing.T) {
	scenario(t, func(w *world) {
		w.storeHangs = true
		first := w.join(0)
		w.join(1)
		w.send("a", 20*time.Second)
		w.after(time.Second, func() {
			first.storeDownUntil = time.Now().Add(time.Minute)
			first.brokerDownUntil = first.storeDownUntil
			first.channel.lose(0)
		})
	})
}

func TestAKeysAcksKeepTheirOrder(t *testing.T) {
	scenario(t, func(w *world) {
		w.slots, w.dedups = []int{2}, true
		in := w.join(0)
		w.send("a", 0) // which sets dedup up
		time.Sleep(time.Second)
		w.on("returning", func(*instance) { in.dedupDelay = time.Second })
		w.send("a", 100*ms)
		w.withID = 0 // so that it has no commit to wait for
		second := w.send("a", 0)
		w.after(500*ms, func() {
			assert.Equal(t, 1, second.successes)
			assert.Len(t, in.channel.live.unacked, 2)
		})
	})
}

func TestARedeliveryIsNotSkippedOnceAnEarlierOneHasRunAgain(t *testing.T) {
	scenario(t, func(w *world) {
		in := w.join(0)
		w.on("returning", func(*instance) { in.channel.cut = true })
		w.send("a", 100*ms)
		w.send("a", 3*time.Second)
		w.after(2*time.Second, func() { // too late for the first ack to be in doubt
			in.channel.cut, w.mayRepeat = false, true
			in.channel.lose(0)
		})
	})
}

func TestAClosedBookOutlastsAnOutageThatHoldsUpItsRedeliveries(t *testing.T) {
	scenario(t, func(w *world) {
		in := w.join(0)
		w.send("a", 0, retry.Snooze(2*time.Second))
		second := w.send("a", 0)
		w.after(5200*ms, func() { // between two renewals, so that its next channel has the same lease
			in.channel.lose(0)
			in.storeDownUntil = time.Now().Add(2 * lostAfter)
			w.returned = append(w.returned, w.copies[0]) // as if its ack had been lost
			assert.Equal(t, 1, second.successes)
		})
	})
}

func TestAKeyCatchesUpSoonAfterTheBrokerHasHeldItsFirst(t *testing.T) {
	scenario(t, func(w *world) {
		const heldFor = 17 * time.Second
		w.join(0)
		w.after(0, func() { w.holdUp = heldFor })
		last := w.send("a", 0, retry.Snooze(time.Second))
		for began := time.Now(); time.Since(began) < heldFor; time.Sleep(200 * ms) {
			last = w.send("a", 0)
		}
		w.assertHandled(last, heldFor/2)
	})
}

func TestADeepKeysMessagesAreCopiedOnceHoweverOftenItsFirstFails(t *testing.T) {
	scenario(t, func(w *world) {
		const behind, snoozes = 400, 5
		w.join(0)
		last := w.send("a", 10*ms, slices.Repeat([]error{retry.Snooze(3 * time.Second)}, snoozes)...)
		for range behind {
			last = w.send("a", 10*ms)
		}
		w.assertHandled(last, snoozes*3*time.Second+behind*15*ms)
		w.after(0, func() {
			assert.LessOrEqual(t, len(w.copies), behind+snoozes*int(w.backlogsBeyond))
			assert.Zero(t, w.expired)
		})
	})
}

func TestTheRestOfAReplayIsParkedBehindAFirstThatFailsStraightBack(t *testing.T) {
	scenario(t, func(w *world) {
		const behind = 30
		w.join(0)
		w.send("a", 0, retry.Permanent(errCut), retry.Permanent(errCut))
		for range behind {
			w.send("a", 0)
		}
		w.after(time.Second, func() { w.replay(1) })
		w.after(3*time.Second, func() { assert.Len(t, w.parked, 1+behind) })
	})
}

func TestABacklogWhoseBookIsLostGoesOnAtOnce(t *testing.T) {
	scenario(t, func(w *world) {
		w.backlogsBeyond = 2
		first := w.join(0)
		last := w.send("a", 0, retry.Snooze(20*time.Second))
		for range 50 {
			last = w.send("a", 0)
		}
		w.after(time.Second, func() { w.over = true; first.crash() })
		w.after(time.Second, func() { w.orders, w.storeForgot, w.forgets = order.NewMemoryStore(), true, true })
		w.join(1)
		w.assertHandled(last, 5*time.Second)
	})
}

func TestAKeyDoesNotWaitForAMessageThatTheBrokerLostBeforeConfirmingIt(t *testing.T) {
	t.Parallel()
	for name, handsOver := range map[string]bool{"under the same owner": false, "under the next": true} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(w *world) {
				w.classic = true
				in := w.join(0)
				w.send("a", 0, retry.Snooze(8*time.Second))
				time.Sleep(100 * ms)
				w.on("copying", func(*instance) {
					unwritten := in.channel.live.unacked[0]
					w.excuse(unwritten.job, "vanishes")
					unwritten.gone, in.channel.live.unacked = true, nil
					if in.channel.lose(0); handsOver {
						w.over = true
						in.crash()
					}
				})
				w.send("a", 0)
				time.Sleep(time.Second)
				w.join(1)
				w.assertHandled(w.send("a", 0), 8*time.Second)
			})
		})
	}
}

func TestAMessageThatIsReturnedLateKeepsItsTicket(t *testing.T) {
	scenario(t, func(w *world) {
		in := w.join(0)
		w.send("a", 0, retry.Snooze(2*time.Second))
		time.Sleep(100 * ms)
		var late stored
		w.on("copying", func(*instance) {
			late, in.channel.live.unacked = in.channel.live.unacked[0].stored, nil
			in.channel.lose(0)
		})
		w.send("a", 0)
		time.Sleep(time.Second)
		last := w.send("a", 0)
		w.after(5*time.Second, func() {
			late.returns++
			w.publish(late)
		})
		w.assertHandled(last, 3*time.Second)
	})
}

func TestAFewSlowCallsDoNotSendTheOthersAwayForTooLong(t *testing.T) {
	scenario(t, func(w *world) {
		w.slots, w.prefetches = []int{16}, []int{0}
		w.join(0)
		var last *job
		var needed time.Duration
		for i := range 400 {
			var failures []error
			if i%7 == 0 {
				failures, needed = []error{retry.Snooze(300 * ms)}, needed+320*ms
			}
			last, needed = w.send("quick", 20*ms, failures...), needed+20*ms
			if i%4 == 0 {
				w.send(fmt.Sprint("slow", i%32), 2*time.Second)
			}
		}
		w.assertHandled(last, needed*5/4)
	})
}

func TestASlowFirstCallDoesNotStallTheQuickOnesBehindIt(t *testing.T) {
	scenario(t, func(w *world) {
		w.join(0)
		w.send("other", 10*time.Second)
		time.Sleep(11 * time.Second)
		last := w.send("a", 0, retry.Snooze(2*time.Second))
		for range 100 {
			last = w.send("a", 0)
		}
		w.assertHandled(last, 6*time.Second)
	})
}
