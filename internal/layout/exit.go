package layout

import (
	"fmt"
	"hash/crc32"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/topology"
)

const (
	exitHeader     = hopHeader + "exit"
	exchangeHeader = hopHeader + "exchange"
	// An exchange's routing keys are spread over this many exit queues. A key that no
	// queue is bound to then clogs few others, and keys with IDs in them add no more queues.
	exitLanes = 64
)

// Exit is the last queue before a destination. It holds what cannot be delivered, so
// that the shared rungs keep flowing.
func (s Scheme) Exit(to topology.Destination) topology.Queue {
	kind, arguments := "to-", queuespec.ReturnAfter(0, to.RoutingKey)
	switch {
	case to.AllowUnroutable && to.Exchange == "":
		kind, arguments = "offer-", queuespec.ForwardAfter(0, "")
	case to.AllowUnroutable:
		kind, arguments = "offer-", queuespec.ForwardAfter(0, s.offerExchange())
	case to.Exchange != "":
		arguments = queuespec.ForwardAfter(0, to.Exchange)
	}
	name := queuespec.Fill(s.ladderName(kind+"queue.{queue}"), to.RoutingKey)
	if to.Exchange != "" {
		lane := crc32.ChecksumIEEE([]byte(to.RoutingKey)) % exitLanes
		name = queuespec.Fill(s.ladderName(fmt.Sprintf("%sexchange.{queue}.%d", kind, lane)), to.Exchange)
	}
	return topology.Queue{Name: name, Arguments: arguments, Bindings: matching(s.positionExchange(len(positions)), exitHeader, name)}
}

// ExitPlan is a destination's [Scheme.Exit], last, and all that it needs besides the spine.
//
// The broker holds a due message until some queue takes it. So one that may be unroutable
// also goes to a queue that discards it, and is held only while a real queue is full or down.
func (s Scheme) ExitPlan(to topology.Destination) topology.Plan {
	if !to.AllowUnroutable {
		return topology.Plan{Queues: []topology.Queue{s.Exit(to)}}
	}
	plan := topology.Plan{
		Exchanges: []topology.Exchange{{Name: s.offerExchange(), Kind: amqp091.ExchangeHeaders}},
		Queues:    []topology.Queue{s.discardQueue(), s.Exit(to)},
	}
	if to.Exchange != "" {
		// An alternate exchange is found by name, where a binding would be lost if the destination were declared anew.
		plan.Exchanges = append(plan.Exchanges, topology.Exchange{
			Name: queuespec.Fill(s.ladderName("offer.{queue}"), to.Exchange), Kind: amqp091.ExchangeFanout,
			Arguments: amqp091.Table{"alternate-exchange": to.Exchange},
			Bindings:  matching(s.offerExchange(), exchangeHeader, to.Exchange),
		})
	}
	return plan
}

func (s Scheme) exitHeaders(to topology.Destination) amqp091.Table {
	headers := amqp091.Table{exitHeader: s.Exit(to).Name}
	switch {
	case to.AllowUnroutable && to.Exchange == "": // the default exchange takes no bindings, but does take a second key
		headers["BCC"] = []any{s.discardQueue().Name}
	case to.AllowUnroutable:
		headers[exchangeHeader] = to.Exchange
	}
	return headers
}

func (s Scheme) offerExchange() string { return s.ladderName("offer") }

func (s Scheme) discardQueue() topology.Queue {
	return topology.Queue{
		Name:      s.ladderName("discard"),
		Arguments: amqp091.Table{"x-queue-type": "quorum", "x-message-ttl": int64(0)},
		Bindings:  []topology.Binding{{Source: s.offerExchange()}},
	}
}
