package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

const (
	sendTimeout = time.Minute
	// Copies in flight get this long after a cancellation, since to leave them would duplicate them.
	sendGrace = 5 * time.Second
	// A rate-limited replay sends this many bursts a second.
	burstsPerSecond = 20
)

// ReplayOptions adjusts [Source.Replay].
type ReplayOptions struct {
	// To is a queue that gets every message, in place of the one that failed it.
	To string
	// Rate is the most messages to send in a second. Zero means no limit.
	Rate float64
	// DryRun only counts.
	DryRun bool
	// OnProgress, if set, is called after each page.
	OnProgress func(Progress)
}

// Replay sends each matching message back to the one queue that failed it, with a fresh
// budget of retries. An original is removed once its copy is confirmed and routed, so a
// crash may leave both but never neither. A message that has nowhere to go stays parked
// while the others are sent, and the error says why.
func (s *Source) Replay(ctx context.Context, filter Filter, options ReplayOptions) (Progress, error) {
	if options.Rate < 0 || math.IsNaN(options.Rate) {
		return Progress{}, fmt.Errorf("the rate is %v; use messages per second, or 0 for no limit", options.Rate)
	}
	if err := topology.CheckName(options.To); err != nil && options.To != "" {
		return Progress{}, fmt.Errorf("the queue to replay to is %w", err)
	}
	j := job{filter: filter, onProgress: options.OnProgress}
	if options.DryRun {
		return s.run(ctx, j)
	}
	b, err := s.client.connect()
	if err != nil {
		return Progress{}, err
	}
	if to := cmp.Or(options.To, s.owner); to != "" {
		if err := s.client.exists(ctx, to); err != nil {
			return Progress{}, fmt.Errorf("cannot replay: %w", err)
		}
	}
	r := replay{broker: b, to: options.To, limiter: rate.NewLimiter(rate.Inf, maxPage)}
	if options.Rate > 0 {
		perSecond := int(min(math.Ceil(options.Rate), maxPage*burstsPerSecond))
		r.limiter = rate.NewLimiter(rate.Limit(options.Rate), max(1, perSecond/burstsPerSecond))
		j.maxMatches = perSecond
	}
	j.removes, j.act = true, func(matches []Message) ([]int, error) { return r.page(ctx, matches) }
	progress, err := s.run(ctx, j)
	if r.kept > 0 {
		err = errors.Join(err, fmt.Errorf("%d could not be replayed and stay parked; the first was %w", r.kept, r.firstKept))
	}
	return progress, err
}

type replay struct {
	*broker
	to        string
	limiter   *rate.Limiter
	kept      int
	firstKept error
}

func (r *replay) page(ctx context.Context, matches []Message) (done []int, err error) {
	for from := 0; from < len(matches) && err == nil; from += r.limiter.Burst() {
		var copies []confirm.Message
		var places []int
		for i := from; i < min(from+r.limiter.Burst(), len(matches)); i++ {
			if next, err := r.copyOf(&matches[i]); err != nil {
				r.keep(&matches[i], err)
			} else {
				copies, places = append(copies, next), append(places, i)
			}
		}
		if err := r.limiter.WaitN(ctx, len(copies)); err != nil {
			return done, err
		}
		for i, failure := range r.send(ctx, copies) {
			switch {
			case failure == nil:
				done = append(done, places[i])
			case errors.Is(failure, delivery.ErrUnroutable):
				r.keep(&matches[places[i]], failure)
			default: // the rest would fare no better
				err = fmt.Errorf("replay to %q: %w", copies[i].RoutingKey, failure)
			}
		}
	}
	return done, err
}

func (r *replay) keep(m *Message, why error) {
	if r.kept++; r.firstKept == nil {
		r.firstKept = fmt.Errorf("message %s: %w", m.ID, why)
	}
}

func (r *replay) copyOf(m *Message) (confirm.Message, error) {
	queue := cmp.Or(r.to, m.Queue)
	out := confirm.Message{RoutingKey: queue}
	switch {
	case queue == "" && m.delayed:
		out.Exchange, out.RoutingKey = m.Exchange, m.RoutingKey
	case queue == "":
		return out, errors.New("it names no queue; say which queue to replay it to")
	}
	if max(len(out.Exchange), len(out.RoutingKey)) > topology.MaxName {
		return out, errors.New("its destination's name is too long; say which queue to replay it to")
	}
	budget := wire.ParkedBudget(r.frameSize)
	out.Publishing = wire.Copy(m.original(), delivery.Record{Queue: queue, Replayed: time.Now()})
	if wire.Check(out.Publishing, budget) == nil {
		return out, nil
	}
	out.Publishing = wire.Bare(m.original())
	return out, wire.Check(out.Publishing, budget)
}

// send outlives ctx for a moment, to hear the fate of what is in flight.
func (b *broker) send(ctx context.Context, messages []confirm.Message) []error {
	sending, cancel := context.WithTimeout(context.WithoutCancel(ctx), sendTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(sendGrace, cancel) })()
	return b.sender.Send(sending, messages...)
}
