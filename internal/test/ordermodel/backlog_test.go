package ordermodel

import (
	"context"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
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
	failed := false
	err = c.call(func() {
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
	return records, len(records) < count, err
}
