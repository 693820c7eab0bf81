package policies

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/logcount"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

// Set is one pond's policies.
type Set struct {
	config    Config
	byDefault policy
	named     map[string]policy
	report    func(delivery.Outcome)
	inUse     atomic.Bool
	logs      *logcount.Handler
	orders    *scheduler.Orders

	mu      sync.Mutex
	chains  map[string]*chain
	checked map[string]bool // the handlers that Plugin has seen
}

// chain is one handler's middlewares. A skipped handler's is empty.
type chain struct {
	outsideIn []message.HandlerMiddleware
	brake     *brake.Brake
	discards  bool
	order     *scheduler.Order
}

var alwaysPark, _ = poison.New(poison.Config{})

// New checks the policies, and names the handler, field, value and fix of each fault.
func New[P ~fields](config Config, defaultPolicy P, handlers map[string]P) (*Set, error) {
	logs := logcount.New(cmp.Or(config.Logger, slog.Default()).Handler())
	config.Logger = slog.New(logs)
	p := &Set{config: config, logs: logs, report: newReporter(config), chains: map[string]*chain{}, checked: map[string]bool{}}
	p.byDefault, p.named = policy(defaultPolicy), map[string]policy{}
	for name, own := range handlers {
		p.named[name] = policy(own)
	}
	byDefault, err := p.newChain("", p.byDefault)
	if err != nil {
		return nil, fmt.Errorf("policy Default: %w", err)
	}
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(p.named)) {
		chain, err := p.newChain(name, p.named[name].or(p.byDefault))
		if p.chains[name] = chain; err != nil {
			errs = append(errs, fmt.Errorf("handler %q: %w", name, err))
		}
	}
	if errs != nil {
		return nil, errors.Join(errs...)
	}
	p.orders = newOrders(byDefault.order, p.chains)
	return p, nil
}

func (p *Set) newChain(handler string, policy policy) (*chain, error) {
	poisoner, poisonErr := poison.New(policy.Poison)
	retrier, retryErr := retry.New(policy.Retry)
	deduplicator, dedupErr := dedup.New(policy.Dedup)
	limitRate, limitErr := limit.New(policy.Limit)
	limitTime, timeoutErr := newTimeout(policy.Timeout)
	handlerBrake, brakeErr := brake.New(policy.Brake, func(outcome delivery.Outcome) {
		outcome.Handler = handler
		p.report(outcome)
	})
	if _, hasExchange := p.config.AMQP.Queue.Arguments["x-dead-letter-exchange"]; policy.Poison.Action == poison.Reject && !hasExchange {
		poisonErr = errors.New("Poison.Action is Reject, but AMQP.Queue.Arguments has no x-dead-letter-exchange; add it, or use poison.RejectTo where a broker policy or a subscriber's own config sets the exchange")
	}
	parker := poisoner
	if action := policy.Poison.Action; action == poison.Discard || action == poison.Requeue {
		parker = alwaysPark
	}
	ordered, orderErr := order.New(policy.Order, handler, parker)
	if err := errors.Join(retryErr, dedupErr, poisonErr, brakeErr, orderErr, limitErr, timeoutErr); err != nil || policy.Skip {
		return &chain{}, err
	}
	outsideIn := []message.HandlerMiddleware{poisoner, retrier, handlerBrake.Middleware, limitRate, p.skipCancelled(policy.Dedup, deduplicator), limitTime}
	if ordered != nil {
		outsideIn = append(outsideIn, scheduler.CheckLease)
	}
	return &chain{outsideIn, handlerBrake, policy.Poison.Action == poison.Discard, ordered}, nil
}

func (p *Set) chain(handler string) *chain {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.chains[handler] == nil {
		p.chains[handler], _ = p.newChain(handler, p.byDefault) // New checked it
	}
	return p.chains[handler]
}

// CertainTiers are the delays that any subscription will need. With named handlers there
// are none, since a subscription is not told its handler's name.
func (p *Set) CertainTiers() []time.Duration {
	if len(p.named) > 0 || p.byDefault.Skip {
		return nil
	}
	return p.byDefault.Retry.Tiers()
}

// Middleware runs next under its handler's policy, if the message is from one of the pond's subscribers.
func (p *Set) Middleware(next message.HandlerFunc) message.HandlerFunc {
	p.inUse.Store(true)
	type binding struct {
		sub     *scheduler.Subscription
		handler message.HandlerFunc
	}
	var bound atomic.Pointer[binding] // the router calls Middleware once for each handler
	return func(msg *message.Message) ([]*message.Message, error) {
		d := scheduler.Of(msg)
		if d == nil || d.Applying == p { // added to both the router and the handler
			return next(msg)
		}
		b := bound.Load()
		if b == nil || b.sub != d.Subscription {
			c := p.chain(d.Subscription.Handler())
			if len(c.outsideIn) > 0 {
				d.Subscription.SetPolicy(c.around)
			}
			b = &binding{d.Subscription, c.around(next)}
			bound.Store(b)
		}
		d.Applying = p
		defer func() { d.Applying = nil }()
		return b.handler(msg)
	}
}

// Of returns the middlewares that a handler is presumed to have, or nil if it is skipped or no
// router has the pond's. The handler may yet turn out to have none, so they discard nothing.
func (p *Set) Of(handler string) message.HandlerMiddleware {
	c := p.chain(handler)
	if !p.inUse.Load() || len(c.outsideIn) == 0 {
		return nil
	}
	if c.discards {
		c = &chain{outsideIn: append([]message.HandlerMiddleware{alwaysPark}, c.outsideIn[1:]...)}
	}
	return c.around
}

func (c *chain) around(handler message.HandlerFunc) message.HandlerFunc {
	for _, middleware := range slices.Backward(c.outsideIn) {
		handler = middleware(handler)
	}
	return handler
}

// Plugin is Pond.Plugin.
func (p *Set) Plugin(router *message.Router) error {
	router.AddPublisherDecorators(func(pub message.Publisher) (message.Publisher, error) {
		if pub == nil {
			return nil, nil
		}
		return delivery.StampCauses(pub), nil
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	for name := range router.Handlers() {
		p.checked[name] = true
	}
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(p.named)) {
		if !p.checked[name] {
			errs = append(errs, fmt.Errorf("millpond: Config.Handlers has a policy for %q, but %w", name, p.noSuchHandler()))
		}
	}
	return errors.Join(errs...)
}

func (p *Set) noSuchHandler() error {
	return fmt.Errorf("the router has no such handler; it has %q", slices.Sorted(maps.Keys(p.checked)))
}

// Pause is Pond.Pause.
func (p *Set) Pause(handler string) error { return p.withBrake(handler, (*brake.Brake).Pause) }

// Resume undoes [Set.Pause], or releases a brake that engaged by itself.
func (p *Set) Resume(handler string) error { return p.withBrake(handler, (*brake.Brake).Resume) }

func (p *Set) withBrake(handler string, use func(*brake.Brake)) error {
	var err error
	p.mu.Lock()
	if len(p.checked) > 0 && !p.checked[handler] && p.chains[handler] == nil {
		err = fmt.Errorf("millpond: handler %q: %w", handler, p.noSuchHandler())
	}
	p.mu.Unlock()
	if err != nil {
		return err
	}
	handlerBrake := p.chain(handler).brake
	if handlerBrake == nil {
		return fmt.Errorf("millpond: handler %q is skipped by its policy, so it has no brake", handler)
	}
	use(handlerBrake)
	return nil
}

// Report logs an outcome and passes it to Config.OnOutcome.
func (p *Set) Report(outcome delivery.Outcome) { p.report(outcome) }

// Logger returns Config.Logger with repeated lines counted.
func (p *Set) Logger() *slog.Logger { return p.config.Logger }

// Close writes the log's outstanding counts. A transport calls it when all else has ended.
func (p *Set) Close() { p.logs.Close() }
