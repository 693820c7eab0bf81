package main

import (
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
)

// publishing describes confirmed publishes.
type publishing struct {
	messages, size, goroutines, batch int
	delay                             time.Duration
}

type publisher func() (pub message.Publisher, closePub func() error)

func ourPublisher() (message.Publisher, func() error) {
	pond := must(millpond.New(millpond.Config{AMQP: direct.queueConfig(0)}))
	return pond.Publisher(), pond.Close
}

func stockPool(channels int) publisher {
	return func() (message.Publisher, func() error) {
		pub := stockPublisher(channels)
		return pub, pub.Close
	}
}

func (p publishing) by(name string, open publisher) contender {
	return contender{name, func() result {
		queue, remove := newQueue()
		defer remove()
		pub, closePub := open()
		defer func() { check(closePub()) }()
		send := func(batch []*message.Message) {
			for _, msg := range batch {
				if p.delay > 0 {
					delay.Message(msg, delay.For(p.delay))
				}
			}
			check(pub.Publish(queue, batch...))
		}
		send(newMessages(1, p.size)) // connects and declares

		messages := newMessages(scaled(p.messages), p.size)
		batches := make(chan []*message.Message, len(messages))
		for batch := range slices.Chunk(messages, p.batch) {
			batches <- batch
		}
		close(batches)
		defer await(func() bool { return depth(queue) == 1+len(messages) })
		return timed(len(messages), func() {
			var senders sync.WaitGroup
			for range p.goroutines {
				senders.Go(func() {
					for batch := range batches {
						send(batch)
					}
				})
			}
			senders.Wait()
		})
	}}
}
