package layout

import (
	"fmt"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/topology"
)

// Resolution is the ladder's smallest step. Delays are rounded up to it.
const Resolution = 10 * time.Millisecond

// MaxDelay is the longest delay: a year, leap day included.
const MaxDelay = span.Max

const (
	hopHeader  = "millpond-delay-"
	skipDigit  = "0"
	ownerInfix = ".for."
)

// positions are the ladder's digit positions from the top down.
var positions = [...]struct {
	unit     time.Duration
	maxDigit time.Duration
}{
	{100 * span.Day, 3}, {10 * span.Day, 9}, {span.Day, 9},
	{10 * time.Hour, 2}, {time.Hour, 9},
	{10 * time.Minute, 5}, {time.Minute, 9},
	{10 * time.Second, 5}, {time.Second, 9},
	{100 * time.Millisecond, 9}, {Resolution, 9},
}

// Route is one message's way down the ladder.
type Route struct {
	// Publish the message to Exchange, with its destination's routing key and these Headers.
	Exchange string
	Headers  amqp091.Table
	// Rungs are the delays that it waits, in order: one for each digit but zero.
	Rungs []time.Duration
	// Queues are the rungs' queues and then those of [Scheme.ExitPlan]. They need [Scheme.Spine] and Exchanges.
	Queues    []topology.Queue
	Exchanges []topology.Exchange
}

// Route works out how a message reaches its destination after delay, through rungs that all share.
func (s Scheme) Route(delay time.Duration, priority uint8, to topology.Destination) (Route, error) {
	return s.route(delay, priority, to, "")
}

// RetryRoute is the way back to a work queue through [Scheme.Rungs] of its own, where the message
// can be counted and read. Only a last fraction of a second is spent in shared ones, which saves 18 queues.
func (s Scheme) RetryRoute(delay time.Duration, priority uint8, queue string) (Route, error) {
	return s.route(delay, priority, topology.Destination{RoutingKey: queue}, queue)
}

// route uses the rungs of owner, or the shared ones if that is empty.
func (s Scheme) route(delay time.Duration, priority uint8, to topology.Destination, owner string) (Route, error) {
	if delay <= 0 || delay > MaxDelay {
		return Route{}, fmt.Errorf("a delay of %s is out of range; use %s to a year (%s)", delay, Resolution, span.Format(MaxDelay))
	}
	exit := s.ExitPlan(to)
	route := Route{Headers: s.exitHeaders(to), Exchanges: exit.Exchanges}
	left := span.Ceil(delay, Resolution)
	for i, position := range positions {
		rung := left.Truncate(position.unit)
		left -= rung
		switch {
		case rung > 0:
			if route.Exchange == "" {
				route.Exchange = s.positionExchange(i)
			} else if rung < time.Second {
				owner = ""
			}
			route.Headers[positionHeader(i)] = rungLabel(rung, priority, owner)
			route.Rungs = append(route.Rungs, rung)
			route.Queues = append(route.Queues, s.rung(i, rung, priority, owner))
		case route.Exchange != "":
			route.Headers[positionHeader(i)] = skipDigit
		}
	}
	route.Queues = append(route.Queues, exit.Queues...)
	return route, nil
}

// Spine is the part of the ladder that every route needs: its exchanges and the catch-all queue.
//
// A zero digit is passed down by a binding of its own. An alternate exchange would also
// pass down a digit whose queue had been deleted, and the message would arrive early.
func (s Scheme) Spine() topology.Plan {
	var plan topology.Plan
	var fromAbove []topology.Binding
	for i := range positions {
		name := s.positionExchange(i)
		plan.Exchanges = append(plan.Exchanges, topology.Exchange{Name: name, Kind: amqp091.ExchangeHeaders, Bindings: fromAbove})
		fromAbove = matching(name, positionHeader(i), skipDigit)
	}
	strays := s.ladderName("stray")
	catchAll := s.CatchAll()
	catchAll.Bindings = []topology.Binding{{Source: strays}}
	plan.Queues = []topology.Queue{catchAll}
	plan.Exchanges = append(plan.Exchanges,
		topology.Exchange{Name: s.positionExchange(len(positions)), Kind: amqp091.ExchangeHeaders, Arguments: amqp091.Table{"alternate-exchange": strays}, Bindings: fromAbove},
		topology.Exchange{Name: strays, Kind: amqp091.ExchangeFanout})
	return plan
}

// Ladder is the spine with all 78 rungs of one priority. Each destination also needs its [Scheme.ExitPlan].
func (s Scheme) Ladder(priority uint8) topology.Plan {
	plan := s.Spine()
	plan.Queues = append(plan.Queues, s.Rungs("", priority)...)
	return plan
}

// Rungs returns the 78 rungs that a work queue can have at one priority, or the shared ones if
// queue is empty. The longest position comes first. They need [Scheme.Spine].
func (s Scheme) Rungs(queue string, priority uint8) []topology.Queue {
	var queues []topology.Queue
	for i := range positions {
		queues = append(queues, s.digits(i, priority, queue)...)
	}
	return queues
}

// Siblings returns the queues of every digit in the position that rung belongs to.
func (s Scheme) Siblings(rung time.Duration, priority uint8) []topology.Queue {
	for i, position := range positions {
		if rung >= position.unit {
			return s.digits(i, priority, "")
		}
	}
	return nil
}

func (s Scheme) digits(position int, priority uint8, owner string) []topology.Queue {
	var queues []topology.Queue
	for digit := range positions[position].maxDigit {
		queues = append(queues, s.rung(position, (digit+1)*positions[position].unit, priority, owner))
	}
	return queues
}

func (s Scheme) rung(position int, delay time.Duration, priority uint8, owner string) topology.Queue {
	name := s.ladderName(rungLabel(delay, priority, ""))
	if owner != "" {
		name = queuespec.Fill(name+ownerInfix+"{queue}", owner)
	}
	return topology.Queue{
		Name:      name,
		Arguments: queuespec.ForwardAfter(delay, s.positionExchange(position+1)),
		Bindings:  matching(s.positionExchange(position), positionHeader(position), rungLabel(delay, priority, owner)),
	}
}

func (s Scheme) ladderName(label string) string { return s.withDefaults().Prefix + ".delay." + label }

// positionExchange gives the exit exchange for the position below the last.
func (s Scheme) positionExchange(position int) string {
	if position == len(positions) {
		return s.ladderName("exit")
	}
	return s.ladderName("by-" + span.Format(positions[position].unit))
}

func positionHeader(position int) string { return hopHeader + span.Format(positions[position].unit) }

func rungLabel(delay time.Duration, priority uint8, owner string) string {
	label := span.Format(delay) + queuespec.PrioritySuffix(priority)
	if owner != "" {
		label += ownerInfix + owner
	}
	return label
}

func matching(source, header, value string) []topology.Binding {
	return []topology.Binding{{Source: source, Arguments: amqp091.Table{"x-match": "all", header: value}}}
}
