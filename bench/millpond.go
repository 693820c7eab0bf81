package main

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

// store opens one kind of dedup.
type store func() (config dedup.Config, closeStore func())

func inRedis() (dedup.Config, func()) {
	rdb := newRedis(0)
	return dedup.Config{Store: redisstore.New(rdb), Window: window}, func() { check(rdb.Close()) }
}

func inMemory() (dedup.Config, func()) {
	return dedup.Config{Store: dedup.NewMemoryStore(0), Window: window}, func() {}
}

func inPostgres() (dedup.Config, func()) {
	pool := newPostgres(postgresPool)
	s := must(pgstore.New(pool, pgstore.Config{Table: "bench_dedup"}))
	check(s.CreateTable(background))
	return dedup.Config{Store: s, Window: window}, func() {
		must(pool.Exec(background, "DROP TABLE bench_dedup"))
		pool.Close()
	}
}

func inInbox() (dedup.Config, func()) {
	pool := newPostgres(postgresPool)
	inbox := must(pgstore.NewInbox(pool, pgstore.Config{Table: "bench_inbox"}))
	check(inbox.CreateTable(background))
	return dedup.Config{Inbox: inbox, Window: window}, func() {
		must(pool.Exec(background, "DROP TABLE bench_inbox"))
		pool.Close()
	}
}

// wiring adds a handler to a router through one of Millpond's interfaces.
type wiring func(s service)

type service struct {
	pond   *millpond.Pond
	policy millpond.Policy
	router *message.Router
	sub    message.Subscriber
	queue  string
	handle message.NoPublishHandlerFunc
}

func viaPond(s service) {
	s.router.AddMiddleware(s.pond.Middleware)
	s.router.AddConsumerHandler("handler", s.queue, s.sub, s.handle)
}

func viaMiddlewares(s service) {
	s.router.AddMiddleware(must(poison.New(s.policy.Poison)), must(retry.New(s.policy.Retry)), must(dedup.New(s.policy.Dedup)))
	s.router.AddConsumerHandler("handler", s.queue, s.sub, s.handle)
}

func viaStockSubscriber(s service) {
	s.sub = must(amqp.NewSubscriber(must(s.pond.Adapt(queueConfig(16))), watermill.NopLogger{}))
	viaPond(s)
}

type event string

func viaCQRS(s service) {
	s.router.AddMiddleware(s.pond.Middleware)
	check(must(cqrs.NewEventProcessorWithConfig(s.router, cqrs.EventProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return s.queue, nil },
		SubscriberConstructor:  func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) { return s.sub, nil },
		Marshaler:              cqrs.JSONMarshaler{},
	})).AddHandlers(cqrs.NewEventHandler("handler", func(ctx context.Context, _ *event) error {
		return s.handle(cqrs.OriginalMessageFromCtx(ctx))
	})))
}

// ours is Millpond with every guarantee on, and the prefetch that the plain client gets.
func ours(wire wiring, open store) consumer {
	return func(w work, queue string, handle handler) (start, stop func()) {
		policy, closeStore := millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(tierDelay)}}, func() {}
		if w.dedup {
			policy.Dedup, closeStore = open()
		}
		pond := must(millpond.New(millpond.Config{AMQP: queueConfig(w.prefetch()), Default: policy}))
		warmUp(pond, queue)
		router := message.NewDefaultRouter(nil)
		sub := must(pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: w.concurrency}))
		wire(service{pond, policy, router, sub, queue, func(msg *message.Message) error { return handle(msg.Metadata["n"]) }})
		return func() { run(router) }, func() {
			check(router.Close())
			check(pond.Close())
			closeStore()
		}
	}
}

// prefetch is what Millpond would choose, and at least enough that one handler never waits.
func (w work) prefetch() int { return max(4*w.concurrency, 16) }

// warmUp has the pond look at its queues, as it does once at start-up.
func warmUp(pond *millpond.Pond, queue string) {
	sub := must(pond.NewSubscriber(millpond.SubscriberConfig{DrainTimeout: time.Second}))
	must(sub.Subscribe(background, queue))
	check(sub.Close())
}

func run(router *message.Router) {
	go func() { check(router.Run(background)) }()
	<-router.Running()
}
