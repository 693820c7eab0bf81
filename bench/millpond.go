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
type store func(at servers) (config dedup.Config, closeStore func())

func inRedis(at servers) (dedup.Config, func()) {
	rdb := at.newRedis(0)
	return dedup.Config{Store: redisstore.New(rdb), Window: window}, func() { check(rdb.Close()) }
}

func inMemory(servers) (dedup.Config, func()) {
	return dedup.Config{Store: dedup.NewMemoryStore(0), Window: window}, func() {}
}

func inPostgres(at servers) (dedup.Config, func()) {
	pool := at.newPostgres(postgresPool)
	return dedup.Config{Store: must(pgstore.New(pool, storeTable)), Window: window}, createTables(pool)
}

func inInbox(at servers) (dedup.Config, func()) {
	pool := at.newPostgres(postgresPool)
	return dedup.Config{Inbox: must(pgstore.NewInbox(pool, inboxTable)), Window: window}, createTables(pool)
}

// withoutBatches hides a store's batch methods, as a user's own store lacks them.
func withoutBatches(open store) store {
	return func(at servers) (dedup.Config, func()) {
		config, closeStore := open(at)
		config.Store = struct{ dedup.Store }{config.Store}
		return config, closeStore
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

// viaPondWriting has the handler write a row in the inbox's transaction.
func viaPondWriting(s service) {
	handle := s.handle
	s.handle = func(msg *message.Message) error {
		must(pgstore.Tx(msg.Context()).Exec(msg.Context(), writeEffect))
		return handle(msg)
	}
	viaPond(s)
}

func viaMiddlewares(s service) {
	s.router.AddMiddleware(must(poison.New(s.policy.Poison)), must(retry.New(s.policy.Retry)), must(dedup.New(s.policy.Dedup)))
	s.router.AddConsumerHandler("handler", s.queue, s.sub, s.handle)
}

func viaStockSubscriber(s service) {
	s.sub = must(amqp.NewSubscriber(must(s.pond.Adapt(direct.queueConfig(16))), watermill.NopLogger{}))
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
		policy, closeStore := millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(w.tierDelay())}}, func() {}
		if w.dedup {
			policy.Dedup, closeStore = open(w.servers())
		}
		closeOrder := func() {}
		if w.ordered {
			policy.Order, closeOrder = orderBy(byNumber)
		}
		pond := must(millpond.New(millpond.Config{AMQP: w.servers().queueConfig(w.prefetch()), Default: policy}))
		warmUp(pond, queue)
		router := message.NewDefaultRouter(nil)
		sub := must(pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: w.concurrency}))
		wire(service{pond, policy, router, sub, queue, func(msg *message.Message) error { return handle(msg.Metadata["n"]) }})
		return func() { run(router) }, func() {
			check(router.Close())
			check(pond.Close())
			closeStore()
			closeOrder()
		}
	}
}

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
