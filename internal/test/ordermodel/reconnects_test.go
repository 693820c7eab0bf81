package ordermodel

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/middleware/dedup"
)

// These are scenarios in which the connection keeps dropping, and messages near their queue's delivery limit.

func TestAMessageNearTheDeliveryLimitIsCopiedWithoutWaitingForASlot(t *testing.T) {
	scenario(t, func(w *world) {
		w.join(0)
		w.send("a", time.Minute)
		w.after(time.Second, func() { w.publish(stored{job: w.newJob("b"), returns: copyAtReturns}) })
		w.after(time.Second, func() { assert.Len(t, w.copies, 1) })
	})
}

func TestReconnectsUnderALongCallLoseNoMessageToTheDeliveryLimit(t *testing.T) {
	for name, send := range map[string]func(w *world){
		"its own and its key's later ones": func(w *world) {
			w.send("a", 2*time.Minute, errBoom)
			w.send("a", 0)
		},
		"those that have tickets": func(w *world) {
			w.send("a", 0, errBoom)
			w.send("a", 2*time.Minute, errBoom)
			w.send("a", 0)
		},
		"one with no key": func(w *world) { w.send("", 2*time.Minute, errBoom) },
	} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(w *world) {
				w.mayRepeat, w.slots = true, []int{8}
				in := w.join(0)
				send(w)
				for range 2 * deliveryLimit {
					w.after(2*time.Second, in.loseChannel)
				}
			})
		})
	}
}

func TestASubscriptionThatHoldsOffSaysThatItIsPaused(t *testing.T) {
	scenario(t, func(w *world) {
		w.mayRepeat = true
		in := w.join(0)
		w.after(0, w.cutEveryCopy)
		w.after(20*time.Second, func() { w.onStep = nil })
		report := in.subscriber.Health()[0]
		assert.Equal(t, health.Paused, report.State)
		assert.ErrorContains(t, report.Err, "delivery limit")

		time.Sleep(time.Minute)
		assert.Equal(t, health.Consuming, in.subscriber.Health()[0].State)
	})
}

func TestReconnectsUnderALongCallDoNotRepeatIt(t *testing.T) {
	for reconnects := 1; reconnects <= 2*copyAtReturns; reconnects++ {
		t.Run(fmt.Sprint(reconnects), func(t *testing.T) {
			scenario(t, func(w *world) {
				w.slots = []int{8}
				in := w.join(0)
				w.send("a", time.Minute)
				w.send("a", 0)
				for range reconnects {
					w.after(5*time.Second, func() { in.channel.lose(0) })
				}
			})
		})
	}
}

func TestASuccessIsRememberedWhileItsRedeliveryWaitsInLine(t *testing.T) {
	scenario(t, func(w *world) {
		in := w.join(0)
		failing, next := w.send("a", 100*ms, errBoom), w.send("b", 100*ms)
		w.after(50*ms, func() { in.channel.lose(300 * ms) })
		w.after(200*ms, func() { failing.takes = 3 * time.Second })
		w.after(2*time.Second, func() { in.channel.lose(0) })
		w.after(20*time.Second, func() { assert.Equal(t, 1, next.successes) })
	})
}

func TestASuccessIsRepeatedAfterAnEarlierOneOfItsKeyThoughTheLinkDropsAgain(t *testing.T) {
	scenario(t, func(w *world) {
		w.mayRepeat = true
		in := w.join(0)
		first := w.send("a", 100*ms)
		w.send("a", 2*time.Second)
		var silent *channel
		w.after(50*ms, func() { silent, in.channel.cut = in.channel, true })
		time.Sleep(1200 * ms) // the first's ack is then too old to be in doubt
		silent.session.Lose(errCut)
		w.after(0, func() { silent.end(); first.takes = 3 * time.Second })
		w.after(2*time.Second, func() { in.channel.lose(0) })
	})
}

type slowClaims struct {
	dedup.BatchStore
	before func()
}

func (s slowClaims) ClaimAll(ctx context.Context, keys []string, owner string, lease time.Duration) ([]dedup.State, error) {
	s.before()
	return s.BatchStore.ClaimAll(ctx, keys, owner, lease)
}

func TestOneSuccessAnswersForOneOfTwoEqualMessagesThoughAClaimOutlastsTwoConnections(t *testing.T) {
	scenario(t, func(w *world) {
		w.dedups, w.mayRepeat, w.slots = true, true, []int{2}
		var in *instance
		delays := make(chan func(), 2)
		w.claims = slowClaims{w.claims, func() {
			select {
			case delay := <-delays:
				delay()
			default:
			}
		}}
		in = w.join(0)
		sendEqual := func() {
			j := w.newJob("e")
			j.id, j.number, j.takes, j.failures = "", 0, 2*time.Second, nil
			w.publish(stored{job: j})
		}
		w.send("w", 100*ms)
		time.Sleep(3 * time.Second)
		w.send("x", 2*time.Second)
		w.after(10*ms, sendEqual)
		time.Sleep(100 * ms)
		w.send("y", 0)
		w.after(0, sendEqual)
		w.after(500*ms, func() {
			delays <- func() { time.Sleep(200 * ms) }
			delays <- func() {
				for range 2 {
					w.after(0, func() { in.channel.lose(0) })
					time.Sleep(700 * ms)
				}
			}
			in.channel.lose(0)
		})
		time.Sleep(20 * time.Second)
	})
}

// cutEveryCopy publishes a message that needs a copy, and ends each connection that begins one.
func (w *world) cutEveryCopy() {
	w.onStep = func(in *instance, step string) {
		if step == "copying" {
			in.channel.lose(0)
		}
	}
	w.publish(stored{job: w.newJob("a"), returns: copyAtReturns})
}

func TestConnectionsThatEndBeforeAnyCopyLoseNoMessageToTheDeliveryLimit(t *testing.T) {
	scenario(t, func(w *world) {
		w.mayRepeat = true
		for place := range w.instances {
			w.join(place)
		}
		w.after(0, w.cutEveryCopy)
		w.after(time.Minute, func() { w.onStep = nil })
	})
}

func TestAMessageNearTheDeliveryLimitIsCopiedThoughAnEarlierOneOfItsKeyWaitsForASlot(t *testing.T) {
	for name, dedups := range map[string]bool{"in line": false, "being claimed": true} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(w *world) {
				w.dedups = dedups
				w.join(0)
				w.send("a", 0)
				w.after(time.Second, func() {})
				w.send("a", time.Minute)
				w.send("b", 0)
				w.after(0, func() { w.publish(stored{job: w.newJob("b"), returns: copyAtReturns}) })
				w.after(500*ms, func() { assert.Len(t, w.copies, 1) })
			})
		})
	}
}

func TestTheRepeatOfAMessageIsFollowedByThatOfTheNextEvenAfterACrash(t *testing.T) {
	scenario(t, func(w *world) {
		w.mayRepeat = true
		in := w.join(0)
		first, second := w.send("a", 0), w.send("a", 0)
		w.after(time.Second, func() { w.publish(stored{job: first, returns: copyAtReturns}) })
		w.after(100*ms, func() {
			in.crash()
			in.channel.end()
			w.returned = append(w.returned, stored{job: second, returns: 1})
		})
		w.join(1)
	})
}

func TestSecondCopiesOfAWaitingMessageAreNotCopiedAgain(t *testing.T) {
	scenario(t, func(w *world) {
		w.slots = []int{8}
		w.join(0)
		w.send("a", 0, errBoom)
		w.send("a", time.Minute)
		last := w.send("a", 0)
		var before int
		w.after(0, func() { w.publish(stored{job: w.newJob("a"), returns: copyAtReturns}) })
		w.after(20*time.Second, func() {
			waiting := w.copies[slices.IndexFunc(w.copies, func(s stored) bool { return s.job == last })]
			before = len(w.copies)
			w.publish(waiting)
			w.publish(waiting)
		})
		w.after(5*time.Second, func() { assert.Len(t, w.copies, before) })
	})
}
