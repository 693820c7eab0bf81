// Package quorum counts and reads quorum queues, and tells when one is old enough to be trusted with the only copy of a message.
//
// AMQP does not show a queue's age. So whoever has seen a queue last for [SafeAge] marks it: it binds
// an auto-delete exchange to the queue. Anyone can look for that exchange, and it goes with the queue.
package quorum

import (
	"context"
	"fmt"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/digest"
	"github.com/millpond-go/millpond/internal/link"
)

// SafeAge is how old a quorum queue must be to survive a broker crash. A younger one can
// vanish, confirmed messages and all: the broker saves its name a full second after the declare.
const SafeAge = 1500 * time.Millisecond

// Unmarked returns those of the queues that are not known to be old. The broker logs an error for each.
func Unmarked(conn *amqp091.Connection, queues ...string) []string {
	var unmarked []string
	for _, queue := range queues {
		err := link.OnChannel(conn, func(ch *amqp091.Channel) error {
			if err := ch.ExchangeDeclarePassive(markName(queue), amqp091.ExchangeFanout, true, true, true, false, nil); err != nil {
				return err
			}
			// A crash may have left the mark unbound, and it would then outlive the queue.
			_ = ch.QueueBind(queue, "", markName(queue), false, nil)
			return nil
		})
		if err != nil {
			unmarked = append(unmarked, queue)
		}
	}
	return unmarked
}

// Age waits until queues that were just seen on conn are safe, and marks them.
// It reports whether all are marked now, which takes a login that may declare.
func Age(ctx context.Context, conn *amqp091.Connection, queues ...string) (marked bool, err error) {
	if len(queues) == 0 {
		return true, nil
	}
	select {
	case <-time.After(SafeAge):
	case <-ctx.Done():
		return false, ctx.Err()
	}
	return link.Await(ctx, func() (bool, error) {
		marked := true
		for _, queue := range queues {
			// An answer on the same connection shows that the broker outlived the wait.
			if err := link.OnChannel(conn, func(ch *amqp091.Channel) error {
				_, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
				return err
			}); err != nil {
				return false, fmt.Errorf("look up queue %q: %w", queue, err)
			}
			marked = mark(conn, queue) == nil && marked
		}
		return marked, nil
	})
}

func mark(conn *amqp091.Connection, queue string) error {
	name := markName(queue)
	return link.OnChannel(conn, func(ch *amqp091.Channel) error {
		if err := ch.ExchangeDeclare(name, amqp091.ExchangeFanout, true, true, true, false, nil); err != nil {
			return err
		}
		err := ch.QueueBind(queue, "", name, false, nil)
		if err != nil { // unbound, it would vouch for the next queue of this name
			_ = link.OnChannel(conn, func(ch *amqp091.Channel) error { return ch.ExchangeDelete(name, true, false) })
		}
		return err
	})
}

// markName starts like the queue's name, so that the same permissions cover both. It is kept
// short, since 4.2 drops the connection over a "not found" whose text is long and not ASCII.
func markName(queue string) string {
	const suffix, maxName, digestLength = ".aged", 120, 12
	if room := maxName - len(suffix); len(queue) > room {
		queue = strings.ToValidUTF8(queue[:room-digestLength-1], "") + "~" + digest.Of(nil, queue)[:digestLength]
	}
	return queue + suffix
}
