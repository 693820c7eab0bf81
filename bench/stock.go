package main

import (
	"maps"
	"strconv"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp091 "github.com/rabbitmq/amqp091-go"
)

// lenient drops the typed headers, without which the stock marshaler could read no retry.
type lenient struct{ amqp.DefaultMarshaler }

func (m lenient) Unmarshal(d amqp091.Delivery) (*message.Message, error) {
	maps.DeleteFunc(d.Headers, func(_ string, value any) bool {
		_, isText := value.(string)
		return !isText
	})
	return m.DefaultMarshaler.Unmarshal(d)
}

func stockPublisher(pool int) *amqp.Publisher {
	config := direct.queueConfig(0)
	config.Publish.ChannelPoolSize = pool
	return must(amqp.NewPublisher(config, watermill.NopLogger{}))
}

// stockWith runs watermill-amqp with several handlers on one queue, under the middleware that around makes.
func stockWith(handlers, prefetch int, around func(queue string, pub message.Publisher) []message.HandlerMiddleware) consumer {
	return func(w work, queue string, handle handler) (start, stop func()) {
		config := direct.queueConfig(prefetch)
		config.Marshaler = lenient{}
		sub, pub, rdb := must(amqp.NewSubscriber(config, watermill.NopLogger{})), stockPublisher(handlers), direct.newRedis(0)
		router := message.NewDefaultRouter(nil)
		router.AddMiddleware(around(queue, pub)...)
		for i := range handlers {
			router.AddConsumerHandler(strconv.Itoa(i), queue, sub, func(msg *message.Message) error {
				call := func() error { return handle(msg.Metadata["n"]) }
				if !w.dedup {
					return call()
				}
				return onceInRedis(rdb, queue+":"+middleware.MessageCorrelationID(msg), call)
			})
		}
		return func() { run(router) }, func() {
			check(router.Close())
			check(pub.Close())
			check(rdb.Close())
		}
	}
}

// handMadeTier republishes a failed message to the same tier that Millpond uses.
func handMadeTier(queue string, pub message.Publisher) []message.HandlerMiddleware {
	return []message.HandlerMiddleware{must(middleware.PoisonQueue(pub, scheme.Tier(queue, tierDelay, 0).Name))}
}

func asDocumented(queue string, pub message.Publisher) []message.HandlerMiddleware {
	return []message.HandlerMiddleware{
		must(middleware.PoisonQueue(pub, scheme.DLQ(queue).Name)),
		middleware.Retry{MaxRetries: 1, InitialInterval: tierDelay, MaxInterval: tierDelay, Multiplier: 1}.Middleware,
	}
}
