package ordermodel

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

func (c *channel) BacklogQueues() scheduler.BacklogQueues {
	return scheduler.BacklogQueues{Count: backlogQueues, Beyond: c.backlogsBeyond, TTL: backlogTTL}
}

func (c *channel) KeepBacklog(int) {}

// addToBacklog needs the lock.
func (w *world) addToBacklog(queue int, s stored) {
	w.logf("%s is in backlog %d", s, queue)
	w.waiting++
	w.backlogs[queue] = append(w.backlogs[queue], &s)
	time.AfterFunc(backlogTTL, func() {
		defer w.lock()()
		if i := slices.Index(w.backlogs[queue], &s); i >= 0 {
			w.logf("%s expires", s)
			w.backlogs[queue] = slices.Delete(w.backlogs[queue], i, i+1)
			w.waiting--
			w.expired++
			w.publish(s)
		}
	})
}

// Release may publish its copies and then fail to remove the originals.
func (c *channel) Release(_ context.Context, queue, count int) (records []delivery.Record, isEmpty bool, err error) {
	c.step("releasing")
	unlock := c.lock()
	isShort := len(c.backlogs[queue]) < count || time.Now().Before(c.lagsUntil)
	if unlock(); isShort { // RabbitMQ's waits to see that no more come
		time.Sleep(200 * ms)
	}
	failed := false
	err = c.call(func() {
		if c.fails(0.01) && time.Since(c.lagsUntil) > time.Minute {
			c.lagsUntil = time.Now().Add(c.upTo(3 * time.Second))
		}
		if time.Now().Before(c.lagsUntil) {
			return
		}
		taken := c.backlogs[queue][:min(count, len(c.backlogs[queue]))]
		for _, s := range taken {
			c.logf("releases %s", s)
			record := s.record()
			record.Due = time.Now()
			records = append(records, record)
			c.publish(stored{job: s.job, headers: record.Headers()})
		}
		if failed = c.fails(0.05); !failed {
			c.backlogs[queue] = c.backlogs[queue][len(taken):]
			c.waiting -= len(taken)
		}
	})
	c.step("released")
	if failed {
		return nil, false, errCut
	}
	return records, len(records) == 0, err
}

// sendIntoBacklog sends more of a blocked key's messages than wait in the ladder.
func (w *world) sendIntoBacklog(key string) (last *job) {
	for range 29 {
		last = w.send(key, 0)
	}
	return last
}

// purgeBacklogs needs the lock.
func (w *world) purgeBacklogs() {
	for queue, waiting := range w.backlogs {
		for _, s := range waiting {
			w.excuse(s.job, "vanishes")
			s.gone = true
		}
		w.waiting -= len(waiting)
		w.backlogs[queue] = nil
	}
}

func TestABacklogQueueThatSeemsEmptyForAMomentIsNotGivenUp(t *testing.T) {
	scenario(t, func(w *world) {
		w.join(0)
		w.send("a", 0, retry.Snooze(5*time.Second))
		last := w.sendIntoBacklog("a")
		w.after(4*time.Second, func() { w.lagsUntil = time.Now().Add(3 * time.Second) })
		w.assertHandled(last, 6*time.Second)
	})
}

func TestAKeyGoesOnAfterAPurgeOfItsBacklogQueueThoughThatFillsAgain(t *testing.T) {
	for name, later := range map[string]struct{ own, others int }{"with its own": {1500, 0}, "with another key's": {5, 200}} {
		t.Run(name, func(t *testing.T) {
			scenario(t, func(w *world) {
				w.vanishes, w.prefetches, w.network = true, []int{0}, 20*ms
				w.join(0)
				last := w.send("a", 0, retry.Snooze(10*time.Second))
				w.send("b", 0, retry.Snooze(10*time.Second), retry.Snooze(3*time.Minute))
				w.sendIntoBacklog("a")
				w.after(2*time.Second, w.purgeBacklogs)
				for range later.own {
					last = w.send("a", 0)
				}
				for range later.others {
					w.send("b", 0)
				}
				w.assertHandled(last, 3*lostAfter)
			})
		})
	}
}

func TestAKeyWithSteadyTrafficGoesOnAfterAPurgeOfItsBacklogQueue(t *testing.T) {
	scenario(t, func(w *world) {
		w.vanishes, w.prefetches = true, []int{0}
		w.join(0)
		w.send("a", 0, retry.Snooze(10*time.Second))
		w.sendIntoBacklog("a")
		w.after(2*time.Second, w.purgeBacklogs)
		next := w.send("a", 0)
		for range 3 * lostAfter / (100 * ms) {
			time.Sleep(100 * ms)
			w.send("a", 0)
		}
		w.assertHandled(next, 0)
	})
}

func TestAParkedKeyWhoseBacklogWasPurgedDoesNotKeepOthersMessagesGoingRound(t *testing.T) {
	scenario(t, func(w *world) {
		w.vanishes, w.prefetches = true, []int{0}
		w.join(0)
		w.send("a", 0, retry.Snooze(10*time.Second), retry.Permanent(errBoom))
		w.send("b", 0, retry.Snooze(10*time.Second), retry.Snooze(3*time.Minute))
		w.sendIntoBacklog("a")
		w.after(2*time.Second, w.purgeBacklogs)
		const others = 200
		for range others {
			w.send("b", 0)
		}
		w.after(40*time.Second, func() { assert.Less(t, len(w.copies), 4*others) })
	})
}

func TestTwoWrongAnswersAroundAnOutageDoNotGiveUpABacklog(t *testing.T) {
	scenario(t, func(w *world) {
		w.mayRepeat = true
		in := w.join(0)
		w.send("a", 0, retry.Snooze(5*time.Second))
		last := w.sendIntoBacklog("a")
		w.after(4*time.Second, func() { w.lagsUntil = time.Now().Add(2 * time.Second) })
		w.after(1950*ms, func() {
			in.brokerDownUntil = time.Now().Add(6 * time.Second)
			in.channel.lose(0)
		})
		time.Sleep(time.Second)
		w.on("releasing", func(*instance) { w.lagsUntil = time.Now().Add(400 * ms) })
		w.assertHandled(last, 20*time.Second)
	})
}
