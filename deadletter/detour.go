package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

const (
	alternateExchange = "alternate-exchange"
	headerExit        = "millpond-delay-exit"
	detourCloseLimit  = time.Minute
)

// detour gives held messages a temporary route to the catch-all. No client can read a
// held message, so the only way to get it out of its queue is to let the broker deliver it.
//
// An exchange gets an alternate exchange that takes only what comes from the exits, so other
// publishers still have their unroutable messages returned. A missing queue gets a stand-in.
type detour struct {
	client   *Client
	conn     *amqp091.Connection
	policies []topology.BrokerPolicy // the vhost's own
	// anchor is an exclusive queue. The stand-ins for missing exchanges go when it does.
	anchor   string
	standIns []string // queues
}

// name is that of the alternate exchange, and starts those of the policies.
func (d *detour) name() string { return d.client.CatchAll() + ".delay.held" }

func (d *detour) open(ctx context.Context, exits []HeldExit) (err error) {
	catchAll := d.client.config.Scheme.CatchAll()
	for _, exit := range exits {
		catchAll.Bindings = append(catchAll.Bindings, topology.Binding{
			Source: d.name(), Arguments: amqp091.Table{"x-match": "all", headerExit: exit.Name},
		})
	}
	if err := topology.Declare(d.conn, topology.Plan{
		Exchanges: []topology.Exchange{{Name: d.name(), Kind: amqp091.ExchangeHeaders}}, Queues: []topology.Queue{catchAll},
	}); err != nil {
		return err
	}
	for _, exit := range exits {
		if exit.Exchange != "" {
			err = d.divertExchange(ctx, exit.Exchange)
		} else {
			err = d.standInForQueue(ctx, exit.Queue)
		}
		if err != nil {
			return err
		}
		// Any change of policy makes a queue try again now, and not in three minutes. This one repeats an argument.
		if err := d.setPolicy(ctx, "queues", exit.Name, map[string]any{"overflow": "reject-publish"}); err != nil {
			return err
		}
	}
	return nil
}

// divertExchange leaves the user's alternate exchanges in place, and adds ours after the last.
func (d *detour) divertExchange(ctx context.Context, name string) error {
	for seen := map[string]bool{d.name(): true}; !seen[name]; {
		seen[name] = true
		exchange, err := d.client.management.Exchange(ctx, name)
		if errors.Is(err, management.ErrNotFound) {
			return d.standInForExchange(name)
		} else if err != nil || strings.HasPrefix(exchange.Policy, d.name()) {
			return err
		}
		definition := map[string]any{} // only one policy applies, so ours keeps the keys of the present one
		if i := slices.IndexFunc(d.policies, func(p topology.BrokerPolicy) bool { return p.Name == exchange.Policy }); i >= 0 {
			maps.Copy(definition, d.policies[i].Definition)
		}
		next, _ := cmp.Or(exchange.Arguments[alternateExchange], definition[alternateExchange]).(string)
		if next == "" {
			definition[alternateExchange] = d.name()
			return d.setPolicy(ctx, "exchanges", name, definition)
		}
		name = next
	}
	return nil
}

func (d *detour) standInForExchange(name string) error {
	return link.OnChannel(d.conn, func(ch *amqp091.Channel) error {
		d.anchor = cmp.Or(d.anchor, d.name()+"."+digest.Of(nil, time.Now().String()))
		if _, err := ch.QueueDeclare(d.anchor, false, false, true, false, nil); err != nil {
			return err
		}
		if err := ch.ExchangeDeclare(name, amqp091.ExchangeDirect, true, true, true, false, amqp091.Table{alternateExchange: d.name()}); err != nil {
			return fmt.Errorf("stand in for exchange %q: %w", name, err)
		}
		return ch.QueueBind(d.anchor, d.anchor, name, false, nil) // a key that no message has
	})
}

// standInForQueue makes a durable classic queue, the only kind that can be deleted only if empty.
func (d *detour) standInForQueue(ctx context.Context, name string) error {
	if err := d.client.exists(ctx, name); !errors.Is(err, topology.ErrMissing) {
		return err
	}
	err := topology.Declare(d.conn, topology.Plan{Queues: []topology.Queue{{Name: name, Arguments: amqp091.Table{"x-queue-type": "classic"}}}})
	if err == nil {
		d.standIns = append(d.standIns, name)
	}
	return err
}

func (d *detour) emptyStandIns(ctx context.Context) error {
	for _, name := range d.standIns {
		if err := d.emptyStandIn(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

func (d *detour) emptyStandIn(ctx context.Context, name string) error {
	b, err := d.client.connect()
	if err != nil {
		return err
	}
	_, err = d.client.Foreign(name).run(ctx, task{removes: true, act: func(page []Message) (done []int, err error) {
		copies := make([]confirm.Message, len(page))
		for i, m := range page {
			record := scheduler.Resume(name, wire.Lookup(m.stored.Headers)).Record
			record.Queue, record.Reason, record.Parked = name, "it was due, but its queue was missing", time.Now()
			copies[i] = confirm.Message{RoutingKey: d.client.config.Scheme.CatchAll().Name, Publishing: wire.Copy(wire.Original(m.stored, name), record)}
			if err := wire.Check(copies[i].Publishing, wire.ParkedBudget(b.frameSize)); err != nil {
				return nil, fmt.Errorf("park message %s from queue %q: %w", m.ID, name, err)
			}
		}
		for i, failure := range b.send(ctx, copies) {
			if err = cmp.Or(err, failure); failure == nil {
				done = append(done, i)
			}
		}
		return done, err
	}})
	return err
}

// close undoes open, even after ctx has ended.
func (d *detour) close(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), detourCloseLimit)
	defer cancel()
	_, err := d.removePolicies(ctx)
	err = errors.Join(err, link.OnChannel(d.conn, func(ch *amqp091.Channel) error {
		if d.anchor != "" {
			if _, err := ch.QueueDelete(d.anchor, false, false, false); err != nil {
				return err
			}
		}
		return ch.ExchangeDelete(d.name(), false, false)
	}))
	for _, name := range d.standIns {
		if failure := d.removeStandIn(ctx, name); failure != nil {
			err = errors.Join(err, fmt.Errorf("queue %q was made to take the held messages, and is still there: %w", name, failure))
		}
	}
	return err
}

func (d *detour) removeStandIn(ctx context.Context, name string) error {
	for {
		if err := d.emptyStandIn(ctx, name); err != nil {
			return err
		}
		err := link.OnChannel(d.conn, func(ch *amqp091.Channel) error {
			_, err := ch.QueueDelete(name, true, true, false)
			return err
		})
		if !link.HasCode(err, amqp091.PreconditionFailed) || pause(ctx) != nil {
			return err
		}
	}
}

func (d *detour) setPolicy(ctx context.Context, applyTo, name string, definition map[string]any) error {
	policy := topology.BrokerPolicy{
		Name: d.name() + "." + digest.Of(nil, applyTo, name), Pattern: "^" + regexp.QuoteMeta(name) + "$", ApplyTo: applyTo, Definition: definition,
	}
	for _, other := range d.policies {
		policy.Priority = max(policy.Priority, other.Priority+1)
	}
	if err := d.client.management.SetPolicy(ctx, policy); err != nil {
		return fmt.Errorf("set a temporary policy, which takes the policymaker tag: %w", err)
	}
	return nil
}

// removePolicies deletes the detour's policies, and returns the others.
func (d *detour) removePolicies(ctx context.Context) (others []topology.BrokerPolicy, err error) {
	all, _, err := d.client.management.Policies(ctx)
	for _, policy := range all {
		if strings.HasPrefix(policy.Name, d.name()+".") {
			err = errors.Join(err, d.client.management.DeletePolicy(ctx, policy.Name))
		} else {
			others = append(others, policy)
		}
	}
	return others, err
}
