package console

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"time"

	"github.com/millpond-go/millpond/deadletter"
)

// source is what parked and waiting messages have in common.
type source interface {
	Count(context.Context, deadletter.Filter) (int, error)
	Purge(context.Context, deadletter.Filter, deadletter.PurgeOptions) (deadletter.Progress, error)
}

func (c *Console) source(s selection) source {
	if s.Waiting {
		return c.client.Waiting(s.Queue)
	}
	return c.parked(s.Queue)
}

func (c *Console) parked(queue string) *deadletter.Source {
	if c.isForeign(queue) {
		return c.client.Foreign(queue)
	}
	return c.client.Source(queue)
}

func (c *Console) isForeign(queue string) bool { return slices.Contains(c.config.Foreign, queue) }

// isWorkQueue is false for the queues that only hold dead letters.
func (c *Console) isWorkQueue(queue string) bool {
	return !c.isForeign(queue) && queue != c.client.CatchAll()
}

// listedMessage is a parked or a waiting message.
type listedMessage struct {
	deadletter.Message
	// At is when it was parked, or is due.
	At time.Time
	// failed is the time that a filter goes by.
	failed time.Time
}

func (c *Console) messages(ctx context.Context, s selection, filter deadletter.Filter) iter.Seq2[listedMessage, error] {
	return func(yield func(listedMessage, error) bool) {
		if s.Waiting {
			c.client.Waiting(s.Queue).List(ctx, filter)(func(m deadletter.WaitingMessage, err error) bool {
				return yield(listedMessage{m.Message, m.Due, cmp.Or(m.LastFailed, m.FirstFailed)}, err)
			})
			return
		}
		c.parked(s.Queue).List(ctx, filter)(func(m deadletter.Message, err error) bool {
			return yield(listedMessage{m, m.Parked, m.Parked}, err)
		})
	}
}
