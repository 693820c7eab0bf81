// Package millpondtest runs a service's Millpond policies on a broker in memory.
//
// It has the real scheduler and middlewares, and under testing/synctest a schedule of hours
// takes milliseconds. Routing follows the config's queue, fanout, direct and topic presets.
// Marshalers, priorities, custom topology builders and crashes are not simulated.
package millpondtest

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/policies"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/rabbitmq"
)

var errClosed = fmt.Errorf("the pond is %w", rabbitmq.ErrClosed)

// Pond stands in for a [millpond.Pond].
type Pond struct {
	policies *policies.Set
	amqp     amqp.Config
	catchAll string
	group    *scheduler.Group
	openCtx  context.Context // ends at Close
	end      context.CancelFunc

	mu       sync.Mutex
	queues   map[string]*queue
	bindings []binding
	sequence uint64
	parked   map[string][]Parked
	outcomes []millpond.Outcome
}

// Parked is a message in a dead-letter queue.
type Parked struct {
	// Message is the message as it was received.
	Message *message.Message
	// Record has the reason, the handler, the retry count and the last failures.
	delivery.Record

	stored   stored
	isOutput bool
}

// New checks config as [millpond.New] does. Config.AMQP may be left unset, and each topic is then a queue.
func New(config millpond.Config) (*Pond, error) {
	p := &Pond{amqp: config.AMQP, catchAll: cmp.Or(config.Scheme.Prefix, "millpond"), queues: map[string]*queue{}, parked: map[string][]Parked{}}
	if p.amqp.Exchange.GenerateName == nil {
		p.amqp = amqp.NewDurableQueueConfig("")
	}
	if err := config.Scheme.Validate(); err != nil {
		return nil, fmt.Errorf("millpond: Scheme.%w", err)
	}
	own, err := p.NewPublisher(millpond.PublisherConfig{})
	if err != nil {
		return nil, err
	}
	if config.Default.Poison.Publisher == nil {
		config.Default.Poison.Publisher = own
	}
	hook := config.OnOutcome
	config.OnOutcome = func(outcome millpond.Outcome) {
		p.mu.Lock()
		p.outcomes = append(p.outcomes, outcome)
		p.mu.Unlock()
		if hook != nil {
			hook(outcome)
		}
	}
	if p.policies, err = policies.New(policies.Config{AMQP: config.AMQP, OnOutcome: config.OnOutcome, Logger: config.Logger}, config.Default, config.Handlers); err != nil {
		return nil, fmt.Errorf("millpond: %w", err)
	}
	p.openCtx, p.end = context.WithCancel(context.Background())
	p.group = scheduler.NewGroup(p.openCtx)
	return p, nil
}

// Middleware is [millpond.Pond.Middleware].
func (p *Pond) Middleware(next message.HandlerFunc) message.HandlerFunc {
	return p.policies.Middleware(next)
}

// Plugin is [millpond.Pond.Plugin].
func (p *Pond) Plugin(router *message.Router) error { return p.policies.Plugin(router) }

// Pause is [millpond.Pond.Pause].
func (p *Pond) Pause(handler string) error { return p.policies.Pause(handler) }

// Resume is [millpond.Pond.Resume].
func (p *Pond) Resume(handler string) error { return p.policies.Resume(handler) }

// Cancel is [millpond.Pond.Cancel].
func (p *Pond) Cancel(ctx context.Context, topic, id string) error {
	return p.policies.Cancel(ctx, "", topic, id)
}

// KeepDelays is [millpond.Pond.KeepDelays].
func (p *Pond) KeepDelays(pub message.Publisher) message.Publisher {
	return p.policies.KeepDelays("", pub)
}

// Health is [millpond.Pond.Health].
func (p *Pond) Health() health.Report {
	return health.Report{Connected: !p.group.Draining(), Subscriptions: p.group.Health()}
}

// Parked returns what is in a work queue's dead-letter queue, oldest first.
func (p *Pond) Parked(queue string) []Parked {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.parked[queue])
}

// Replay sends a work queue's parked messages back to it, each with a fresh budget of retries.
// A parked output goes to where it was going, or stays if no queue takes it.
func (p *Pond) Replay(queue string) {
	p.mu.Lock()
	q, parked := p.queues[queue], p.parked[queue]
	delete(p.parked, queue)
	p.mu.Unlock()
	began := time.Now()
	for _, m := range parked {
		if !m.isOutput {
			record := delivery.Record{Queue: queue, Replayed: began, OrderKey: m.OrderKey, Ticket: m.Ticket, Schedule: m.Schedule}
			m.stored.msg = scheduler.WithRecord(clone(m.Message), record)
			p.push(q, m.stored)
		} else if p.route(m.stored) != nil {
			p.park(queue, m.stored, m.Record, true)
		}
	}
}

func (p *Pond) park(queue string, s stored, record delivery.Record, isOutput bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// Through the headers, so that a test sees the texts cut as they would be.
	p.parked[queue] = append(p.parked[queue], Parked{s.msg, delivery.ReadRecord(record.Headers().Get), s, isOutput})
}

// Outcomes returns what has become of each delivery so far, in order.
func (p *Pond) Outcomes() []millpond.Outcome {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.outcomes)
}

// Close ends every subscription and waits for running handlers. Waiting messages are dropped.
func (p *Pond) Close() error {
	p.group.Drain()
	p.end()
	p.policies.Close()
	return nil
}
