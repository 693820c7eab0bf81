// Package millpondtest runs a service's Millpond policies on a broker in memory.
//
// Under testing/synctest a schedule of hours takes milliseconds. Routing follows the
// config's queue, fanout, direct and topic presets. Marshalers, priorities, custom topology
// builders and crashes are not simulated.
package millpondtest

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Pond stands in for a [millpond.Pond]. Middleware, Plugin, Pause and Resume are the real ones.
type Pond struct {
	*millpond.Policies
	amqp    amqp.Config
	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup

	mu       sync.Mutex
	queues   map[string]*queue
	bindings []binding
	outcomes []millpond.Outcome
}

// Parked is a message in a dead-letter queue.
type Parked struct {
	// Message is the message as it was received.
	Message *message.Message
	// Record has the reason, the handler, the retry count and the last failures.
	delivery.Record
}

// New checks config as [millpond.New] does. Config.AMQP may be left unset, and each topic is then a queue.
func New(config millpond.Config) (*Pond, error) {
	p := &Pond{amqp: orElse(config.AMQP, amqp.NewDurableQueueConfig("")), queues: map[string]*queue{}}
	config.Default.Poison.Publisher = cmp.Or(config.Default.Poison.Publisher, p.Publisher())
	hook := config.OnOutcome
	config.OnOutcome = func(outcome millpond.Outcome) {
		p.mu.Lock()
		p.outcomes = append(p.outcomes, outcome)
		p.mu.Unlock()
		if hook != nil {
			hook(outcome)
		}
	}
	var err error
	if p.Policies, err = millpond.NewPolicies(config); err != nil {
		return nil, err
	}
	p.life, p.end = context.WithCancel(context.Background())
	return p, nil
}

func orElse(config, fallback amqp.Config) amqp.Config {
	if config.Exchange.GenerateName == nil {
		return fallback
	}
	return config
}

// Parked returns what is in a work queue's dead-letter queue, oldest first.
func (p *Pond) Parked(queue string) []Parked {
	p.mu.Lock()
	defer p.mu.Unlock()
	if q := p.queues[queue]; q != nil {
		return slices.Clone(q.parked)
	}
	return nil
}

// Outcomes returns what has become of each delivery so far, in order.
func (p *Pond) Outcomes() []millpond.Outcome {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.outcomes)
}

// Close ends every subscription and waits for running handlers. Waiting messages are dropped.
func (p *Pond) Close() error {
	p.end()
	p.running.Wait()
	return nil
}
