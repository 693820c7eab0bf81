package deadletter

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/topology"
)

// mover sends copies of waiting messages down their work queue's rungs, to wait out the time that they have left.
type mover struct {
	client *Client
	conn   *amqp091.Connection
	mark   string // on each copy

	declared map[string]bool
	owners   map[rungOwner]bool // whose short rungs are declared
	young    []string           // of those declared
	sent     map[string]sentCopies
}

type rungOwner struct {
	queue    string
	priority uint8
}

// sentCopies are those that began their way in one rung.
type sentCopies struct {
	count int
	first time.Time
}

// waitingCopy is a message that is to return to queue at due.
type waitingCopy struct {
	amqp091.Publishing
	queue string
	due   time.Time
	place int // in its page
	from  Tier
}

func (c *waitingCopy) route(scheme topology.Scheme) (layout.Route, error) {
	if layout.IsBacklog(c.from.Delay) { // where its key's owner will look for it
		return layout.Route{Rungs: []time.Duration{c.from.Delay}, Queues: []topology.Queue{scheme.Tier(c.queue, c.from.Delay, c.from.Priority)}}, nil
	}
	left := min(max(time.Until(c.due), layout.Resolution), layout.MaxDelay)
	if left < time.Second { // too soon to wait for a rung of its own to be declared
		return layout.Of(scheme).Route(left, c.Priority, topology.Destination{RoutingKey: c.queue})
	}
	return layout.Of(scheme).RetryRoute(left, c.Priority, c.queue)
}

func newMover(client *Client, conn *amqp091.Connection) *mover {
	return &mover{
		client: client, conn: conn, mark: time.Now().UTC().Format(time.RFC3339Nano),
		declared: map[string]bool{}, owners: map[rungOwner]bool{}, sent: map[string]sentCopies{},
	}
}

// detach returns a copy of a waiting message, with all of Millpond's headers and none of the broker's.
func detach(d amqp091.Delivery, queue string) amqp091.Publishing {
	original := wire.Original(d, queue)
	return wire.Detach(wire.Publishing(d), original.Exchange, original.RoutingKey)
}

// move marks each original as gone once its copy is safely stored. It outlives ctx for a moment, so that none is given back.
func (m *mover) move(ctx context.Context, copies []waitingCopy, gone []bool) error {
	if len(copies) == 0 {
		return nil
	}
	b, err := m.client.connect()
	if err != nil {
		return err
	}
	declaring, cancel := withGrace(ctx)
	defer cancel()
	routes, err := m.route(declaring, copies)
	if err != nil {
		return fmt.Errorf("declare the rungs in which its messages go on waiting: %w", err)
	}
	messages := make([]confirm.Message, len(copies))
	for i, c := range copies {
		maps.Copy(c.Headers, routes[i].Headers)
		c.Headers[headerRenewed] = m.mark
		// Before RabbitMQ 4.2, a rung that someone else is just making may not have its TTL yet.
		c.Expiration = strconv.FormatInt(routes[i].Rungs[0].Milliseconds(), 10)
		messages[i] = confirm.Message{Exchange: routes[i].Exchange, RoutingKey: c.queue, Publishing: c.Publishing}
		if routes[i].Exchange == "" {
			messages[i].RoutingKey = routes[i].Queues[0].Name
		}
	}
	began := time.Now()
	failures := b.send(ctx, messages)
	if _, err := quorum.Age(context.WithoutCancel(ctx), m.conn, m.young...); err != nil {
		return err
	}
	m.young = nil
	for i, failure := range failures {
		if failure != nil {
			err = cmp.Or(err, fmt.Errorf("replace a message by a copy: %w", failure))
			continue
		}
		rung := routes[i].Queues[0].Name
		gone[copies[i].place] = true
		m.sent[rung] = sentCopies{count: m.sent[rung].count + 1, first: cmp.Or(m.sent[rung].first, began)}
	}
	return err
}

// route declares what the routes need. That takes time, so it then works them out again.
func (m *mover) route(ctx context.Context, copies []waitingCopy) ([]layout.Route, error) {
	scheme, routes := m.client.config.Scheme, make([]layout.Route, len(copies))
	for {
		var plan topology.Plan
		if len(m.declared) == 0 {
			plan = layout.Of(scheme).Spine()
		}
		missing := map[string]topology.Queue{}
		need := func(queues []topology.Queue) {
			for _, queue := range queues {
				if !m.declared[queue.Name] {
					missing[queue.Name] = queue
				}
			}
		}
		for i, c := range copies {
			var err error
			if routes[i], err = c.route(scheme); err != nil {
				return nil, err
			}
			need(routes[i].Queues)
			if kind := (rungOwner{c.queue, c.Priority}); !m.owners[kind] {
				m.owners[kind] = true
				need(shortRungs(scheme, kind))
			}
		}
		if len(missing) == 0 {
			return routes, nil
		}
		plan.Queues = slices.AppendSeq(plan.Queues, maps.Values(missing))
		names := slices.Collect(maps.Keys(missing))
		young, err := link.Await(ctx, func() ([]string, error) {
			if err := topology.Declare(m.conn, plan); err != nil {
				return nil, err
			}
			return quorum.Unmarked(m.conn, names...), nil
		})
		if err != nil {
			return nil, err
		}
		m.young = append(m.young, young...)
		for _, name := range names {
			m.declared[name] = true
		}
	}
}

// shortRungs are those under ten seconds. The time left runs through them all during a scan, and
// declared together they age together.
func shortRungs(scheme topology.Scheme, owner rungOwner) []topology.Queue {
	own := slices.DeleteFunc(layout.Of(scheme).Rungs(owner.queue, owner.priority), func(rung topology.Queue) bool {
		return delayOf(rung) < time.Second || delayOf(rung) >= 10*time.Second
	})
	return slices.Concat(own, layout.Of(scheme).Siblings(100*time.Millisecond, owner.priority), layout.Of(scheme).Siblings(layout.Resolution, owner.priority))
}

// made reports whether d is one of its copies.
func (m *mover) made(d *amqp091.Delivery) bool { return wire.Text(d.Headers[headerRenewed]) == m.mark }

// copiesIn is how many of its copies are sure to be in a queue.
func (m *mover) copiesIn(queue Tier) int {
	if sent := m.sent[queue.Name]; time.Since(sent.first) < queue.Delay {
		return sent.count
	}
	return 0
}
