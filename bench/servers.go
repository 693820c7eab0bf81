package main

import (
	"context"
	"crypto/rand"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5/pgxpool"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/topology"
)

// servers is the URLs by which a client reaches each server.
type servers struct{ amqp, redis, postgres string }

var (
	// direct has no added delay. All set-up goes through it.
	direct = servers{os.Getenv("AMQP_URL"), os.Getenv("REDIS_URL"), os.Getenv("POSTGRES_URL")}

	background = context.Background()
	quorumType = amqp091.Table{"x-queue-type": "quorum"}
	scheme     topology.Scheme

	admin  = sync.OnceValue(direct.dial)
	filler = sync.OnceValue(func() *millpond.Pond { return must(millpond.New(millpond.Config{AMQP: direct.queueConfig(0)})) })
)

func (s servers) dial() *amqp091.Connection { return must(amqp091.Dial(s.amqp)) }

func (s servers) queueConfig(prefetch int) amqp.Config {
	config := amqp.NewDurableQueueConfig(s.amqp)
	config.Queue.Arguments = quorumType
	config.Consume.Qos.PrefetchCount = prefetch
	config.Publish.ConfirmDelivery = true
	return config
}

// newRedis takes a pool size of 0 for go-redis's default.
func (s servers) newRedis(pool int) *redis.Client {
	options := must(redis.ParseURL(s.redis))
	options.PoolSize = pool
	return redis.NewClient(options)
}

func (s servers) newPostgres(pool int32) *pgxpool.Pool {
	config := must(pgxpool.ParseConfig(s.postgres))
	config.MaxConns = pool
	return must(pgxpool.NewWithConfig(background, config))
}

// newQueue declares a quorum work queue with Millpond's tiers, which the baselines use too.
func newQueue(delays ...time.Duration) (name string, remove func()) {
	name = "bench-" + rand.Text()[:8]
	plan := topology.Join(topology.Plan{Queues: []topology.Queue{{Name: name, Arguments: quorumType}}}, scheme.Plan(name, delays),
		topology.Plan{Queues: []topology.Queue{layout.Of(scheme).OrderCommands(name)}})
	check(topology.Declare(admin(), plan))
	return name, func() {
		ch := must(admin().Channel())
		defer ch.Close()
		for _, queue := range slices.Concat(plan.Queues, layout.Of(scheme).Order(name).Queues, layout.Of(scheme).Rungs(name, 0)) {
			must(ch.QueueDelete(queue.Name, false, false, false))
		}
	}
}

// declareRungs makes those in which a key's messages wait for a retry, as a running service has them.
func declareRungs(queue string, retry time.Duration) {
	var rungs []topology.Queue
	for delay := 10 * time.Millisecond; delay <= 2*retry; delay = delay.Truncate(100*time.Millisecond) + 100*time.Millisecond {
		rungs = append(rungs, must(layout.Of(scheme).RetryRoute(delay, 0, queue)).Queues...)
	}
	check(topology.DeclareAndAge(admin(), topology.Join(layout.Of(scheme).Spine(), topology.Plan{Queues: rungs})))
}

func depth(queue string) int {
	ch := must(admin().Channel())
	defer ch.Close()
	return must(ch.QueueDeclarePassive(queue, true, false, false, false, nil)).Messages
}

// newMessages makes JSON strings of size bytes, each with its own IDs and its number in "n".
func newMessages(n, size int) []*message.Message {
	body := make([]byte, 0, size+32)
	for len(body) < size {
		body = append(body, rand.Text()...)
	}
	body = body[:size]
	body[0], body[size-1] = '"', '"'
	messages := make([]*message.Message, n)
	for i := range messages {
		messages[i] = message.NewMessage(uuid.New().String(), body)
		messages[i].Metadata = message.Metadata{middleware.CorrelationIDMetadataKey: uuid.New().String(), "n": strconv.Itoa(i), "name": "main.event"}
	}
	return messages
}

func fill(queue string, messages []*message.Message) {
	for len(messages) > 0 {
		n := min(len(messages), 5000)
		check(filler().Publisher().Publish(queue, messages[:n]...))
		messages = messages[n:]
	}
}

func await(condition func() bool) {
	for deadline := time.Now().Add(5 * time.Minute); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			panic("timed out")
		}
	}
}
