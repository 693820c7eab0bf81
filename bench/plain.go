package main

import (
	"sync"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp091 "github.com/rabbitmq/amqp091-go"
)

// once is hand-written dedup around one call of a handler.
type once func(key string, handle func() error) error

// handWritten opens one kind of it.
type handWritten func(at servers) (_ once, closeStore func())

func confirming(conn *amqp091.Connection) *amqp091.Channel {
	ch := must(conn.Channel())
	check(ch.Confirm(false))
	return ch
}

func publishConfirmed(ch *amqp091.Channel, queue string, headers amqp091.Table, body []byte) {
	p := amqp091.Publishing{Headers: headers, Body: body, DeliveryMode: amqp091.Persistent}
	if !must(ch.PublishWithDeferredConfirm("", queue, true, false, p)).Wait() {
		panic("nacked")
	}
}

// plain is a hand-written client: a pool of workers, one ack for each message, and a
// confirmed copy in the tier for each failure, over a connection of its own.
func plain(open handWritten) consumer {
	return func(w work, queue string, handle handler) (start, stop func()) {
		in, out := w.servers().dial(), w.servers().dial()
		once, closeStore := open(w.servers())
		ch, copies, tier := must(in.Channel()), confirming(out), scheme.Tier(queue, tierDelay, 0).Name
		check(ch.Qos(w.prefetch(), 0, false))
		process := func(d *amqp091.Delivery) error {
			call := func() error { return handle(d.Headers["n"].(string)) }
			if !w.dedup {
				return call()
			}
			return once(queue+":"+d.Headers[middleware.CorrelationIDMetadataKey].(string), call)
		}
		var workers sync.WaitGroup
		start = func() {
			deliveries := must(ch.Consume(queue, "plain", false, false, false, false, nil))
			for range w.concurrency {
				workers.Go(func() {
					for d := range deliveries {
						if process(&d) != nil {
							publishConfirmed(copies, tier, d.Headers, d.Body)
						}
						check(d.Ack(false))
					}
				})
			}
		}
		return start, func() {
			check(ch.Cancel("plain", false))
			workers.Wait()
			check(in.Close())
			check(out.Close())
			closeStore()
		}
	}
}

// bare is as fast as the broker and the client library go: no router, and acks in batches.
func bare(w work, queue string, handle handler) (start, stop func()) {
	conn := w.servers().dial()
	ch := must(conn.Channel())
	check(ch.Qos(w.prefetch(), 0, false))
	return func() {
		deliveries := must(ch.Consume(queue, "", false, false, false, false, nil))
		go func() {
			for d := range deliveries {
				check(handle(d.Headers["n"].(string)))
				if d.DeliveryTag%uint64(w.prefetch()/4) == 0 {
					_ = d.Ack(true) // the last may meet a closed connection
				}
			}
		}()
	}, func() { check(conn.Close()) }
}
