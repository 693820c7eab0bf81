package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"golang.org/x/time/rate"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/header"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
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
	// To is a queue that gets every message, in place of its [Message.Destination].
	To string
	// Rate is the most messages to send in a second. Zero means no limit.
	Rate float64
	// DryRun only counts.
	DryRun bool
	// OnProgress, if set, is called after each page.
	OnProgress func(Progress)

	corrected *amqp091.Publishing // sent in place of the one message that is selected
}

// Replay sends each matching message back to the one queue that failed it, with a fresh
// budget of retries, and each output to where it was going. An original is removed once its
// copy is confirmed and routed, so a crash may leave both but never neither. A message that
// has nowhere to go stays parked while the others are sent, and the error says why.
//
// A message keeps its place in its key's order, unless it is sent to another queue.
func (s *Source) Replay(ctx context.Context, filter Filter, options ReplayOptions) (Progress, error) {
	if err := checkRate(options.Rate); err != nil {
		return Progress{}, err
	}
	if err := queuespec.CheckName(options.To); err != nil && options.To != "" {
		return Progress{}, fmt.Errorf("the queue to replay to is %w", err)
	}
	t := task{filter: filter, onProgress: options.OnProgress}
	if options.DryRun {
		return s.run(ctx, t)
	}
	b, err := s.client.connect()
	if err != nil {
		return Progress{}, err
	}
	r := replay{broker: b, client: s.client, options: options, finder: s.newQueueFinder(options), limiter: rate.NewLimiter(rate.Inf, maxPage), accepted: map[publishRoute]bool{}}
	r.checkQueue, r.stamp = func() error { return nil }, sync.OnceValue(time.Now)
	if options.To != "" {
		if err := s.client.exists(ctx, options.To); err != nil {
			return Progress{}, fmt.Errorf("cannot replay: %w", err)
		}
	} else if s.owner != "" {
		r.checkQueue = sync.OnceValue(func() error { return s.client.exists(ctx, s.owner) })
	}
	if options.Rate > 0 {
		perSecond := int(min(math.Ceil(options.Rate), maxPage*burstsPerSecond))
		r.limiter = rate.NewLimiter(rate.Limit(options.Rate), max(1, perSecond/burstsPerSecond))
		t.maxMatches = perSecond
	}
	t.removes, t.act = true, func(matches []Message) ([]int, error) { return r.page(ctx, matches) }
	progress, err := s.run(ctx, t)
	if r.kept > 0 {
		err = errors.Join(err, fmt.Errorf("%d could not be replayed and stay parked; the first was %w", r.kept, r.firstKept))
	}
	return progress, err
}

func checkRate(rate float64) error {
	if rate < 0 || math.IsNaN(rate) {
		return fmt.Errorf("the rate is %v; use messages per second, or 0 for no limit", rate)
	}
	return nil
}

type replay struct {
	*broker
	client  *Client
	options ReplayOptions
	finder  queueFinder
	limiter *rate.Limiter
	// checkQueue fails if the source's work queue is missing. Outputs have no need of it.
	checkQueue func() error
	// stamp is the same on all its copies, so that an ordered queue's owner can tell one replay from the next.
	stamp     func() time.Time
	accepted  map[publishRoute]bool
	kept      int
	firstKept error
}

// publishRoute is what the broker may refuse a publish for by closing the channel: a missing or
// forbidden exchange, a forbidden key, or another login's user_id.
type publishRoute struct{ exchange, routingKey, userID string }

func routeOf(m confirm.Message) publishRoute {
	if m.Exchange == "" {
		return publishRoute{userID: m.UserId}
	}
	return publishRoute{m.Exchange, m.RoutingKey, m.UserId}
}

func (r *replay) page(ctx context.Context, matches []Message) (done []int, err error) {
	if err := r.finder.fill(ctx, matches); err != nil {
		return nil, err
	}
	var copies []confirm.Message
	var places []int
	for i := range matches {
		m := &matches[i]
		if r.options.corrected != nil {
			m.Publishing = *r.options.corrected
		}
		if !m.Output {
			if err := r.checkQueue(); err != nil {
				return nil, fmt.Errorf("cannot replay: %w", err)
			}
		}
		if next, err := r.copyOf(m); err != nil {
			r.keep(m, err)
		} else {
			copies, places = append(copies, next), append(places, i)
		}
	}
	for len(copies) > 0 && err == nil {
		n := r.burst(copies)
		if err := r.limiter.WaitN(ctx, n); err != nil {
			return done, err
		}
		var sent []int
		var displaced []Message
		for i, failure := range r.send(ctx, copies[:n]) {
			m, unroutable := &matches[places[i]], errors.Is(failure, scheduler.ErrUnroutable)
			if failure == nil || unroutable {
				r.accepted[routeOf(copies[i])] = true
			}
			switch {
			case failure == nil:
				if sent = append(sent, places[i]); m.ticket != "" && copies[i].Headers[header.Ticket] == nil {
					displaced = append(displaced, *m)
				}
			case unroutable, errors.Is(failure, confirm.ErrRefused) && (r.sendsAsOutput(m) || copies[i].Exchange != ""):
				r.keep(m, failure)
			default: // the rest would fare no better
				err = fmt.Errorf("replay to %q: %w", copies[i].RoutingKey, failure)
			}
		}
		if failure := r.client.giveUpPlaces(ctx, displaced); failure != nil {
			return done, fmt.Errorf("%d were sent and are still parked: %w", len(sent), failure)
		}
		done, copies, places = append(done, sent...), copies[n:], places[n:]
	}
	return done, err
}

// burst is how many of the copies to send at once. One whose route the broker has yet to accept
// goes alone, since a refusal would cut off its neighbours' confirms and have them sent twice.
func (r *replay) burst(copies []confirm.Message) int {
	copies = copies[:min(len(copies), r.limiter.Burst())]
	if at := slices.IndexFunc(copies, func(m confirm.Message) bool { return !r.accepted[routeOf(m)] }); at >= 0 {
		return max(at, 1)
	}
	return len(copies)
}

func (r *replay) keep(m *Message, why error) {
	if r.kept++; r.firstKept == nil {
		r.firstKept = fmt.Errorf("message %s: %w", m.ID, why)
	}
}

func (r *replay) sendsAsOutput(m *Message) bool { return m.Output && r.options.To == "" }

func (r *replay) copyOf(m *Message) (confirm.Message, error) {
	to, err := r.options.destination(m)
	if err != nil {
		return confirm.Message{}, fmt.Errorf("%w; say which queue to replay it to (ReplayOptions.To, --to)", err)
	}
	out := confirm.Message{Exchange: to.Exchange, RoutingKey: to.RoutingKey}
	budget := wire.ParkedBudget(r.frameSize)
	if r.sendsAsOutput(m) { // its consumers may know nothing of Millpond
		out.Publishing = m.Publishing
		return out, wire.Check(out.Publishing, budget)
	}
	record := delivery.Record{Queue: cmp.Or(r.options.To, m.Queue), Replayed: r.stamp()}
	if record.Queue == m.Queue {
		record.OrderKey, record.Ticket, record.Schedule = m.OrderKey, m.ticket, m.schedule
	}
	out.Publishing, err = wire.CopyWithin(budget, m.original(), record)
	return out, err
}

// send outlives ctx for a moment, to hear the fate of what is in flight.
func (b *broker) send(ctx context.Context, messages []confirm.Message) []error {
	ctx, cancel := withGrace(ctx)
	defer cancel()
	ctx, cancel = context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	return b.sender.Send(ctx, messages...)
}

// withGrace returns a context that ends sendGrace after ctx.
func withGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	graceCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(sendGrace, cancel) })
	return graceCtx, func() { stop(); cancel() }
}
