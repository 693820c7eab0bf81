package behaviour

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/millpondtest"
)

const ms = time.Millisecond

var errBoom = errors.New("boom")

// pond is what the two transports have in common.
type pond interface {
	Middleware(message.HandlerFunc) message.HandlerFunc
	Plugin(*message.Router) error
	Pause(handler string) error
	Resume(handler string) error
	Publisher() message.Publisher
	NewPublisher(millpond.PublisherConfig) (message.Publisher, error)
	NewSubscriber(millpond.SubscriberConfig) (millpond.Subscriber, error)
	Health() health.Report
	Close() error
}

type transport func(*testing.T, millpond.Config) (pond, error)

func inMemory(_ *testing.T, config millpond.Config) (pond, error) { return millpondtest.New(config) }

func onRabbitMQ(queueType string) transport {
	return func(t *testing.T, config millpond.Config) (pond, error) {
		config.AMQP.Connection.AmqpURI = testenv.AMQPURL(t)
		config.AMQP.Queue.Arguments["x-queue-type"] = queueType
		return millpond.New(config)
	}
}

// eachTransport runs test in memory, and on RabbitMQ with each given type of work queue.
func eachTransport(t *testing.T, test func(*testing.T, transport), queueTypes ...string) {
	t.Parallel()
	t.Run("memory", func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, inMemory) }) })
	if queueTypes == nil {
		queueTypes = []string{"quorum"}
	}
	for _, queueType := range queueTypes {
		t.Run(queueType, func(t *testing.T) {
			t.Parallel()
			test(t, onRabbitMQ(queueType))
		})
	}
}

// service is a pond that records its outcomes, and ends with the test.
type service struct {
	pond
	t        *testing.T
	outcomes list[millpond.Outcome]
}

func newConfig() millpond.Config {
	config := millpond.Config{AMQP: amqp.NewDurableQueueConfig(""), Logger: slog.New(slog.DiscardHandler)}
	config.AMQP.Queue.Arguments = amqp091.Table{}
	return config
}

func newService(t *testing.T, open transport, policy millpond.Policy, changes ...func(*amqp.Config)) *service {
	return newServiceWith(t, open, func(config *millpond.Config) {
		config.Default = policy
		for _, change := range changes {
			change(&config.AMQP)
		}
	})
}

func newServiceWith(t *testing.T, open transport, change func(*millpond.Config)) *service {
	s, config := &service{t: t}, newConfig()
	config.OnOutcome = s.outcomes.add
	change(&config)
	var err error
	s.pond, err = open(t, config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

func steps(delays ...time.Duration) millpond.Policy {
	return millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(delays...)}}
}

func (s *service) subscriber(config millpond.SubscriberConfig) millpond.Subscriber {
	subscriber, err := s.NewSubscriber(config)
	require.NoError(s.t, err)
	return subscriber
}

// router has the pond's middleware after the outer ones.
func (s *service) router(outer ...message.HandlerMiddleware) *message.Router {
	router := message.NewDefaultRouter(watermill.NopLogger{})
	router.AddMiddleware(append(slices.Clone(outer), s.Middleware)...)
	return router
}

func (s *service) run(router *message.Router) {
	done := make(chan error, 1)
	go func() { done <- router.Run(context.Background()) }()
	select {
	case <-router.Running():
		s.t.Cleanup(func() { require.NoError(s.t, errors.Join(router.Close(), <-done)) })
	case err := <-done:
		require.NoError(s.t, err)
	}
}

// handle runs one handler, named "handler", on the queue "in".
func (s *service) handle(config millpond.SubscriberConfig, handler message.NoPublishHandlerFunc, outer ...message.HandlerMiddleware) *message.Router {
	router := s.router(outer...)
	router.AddConsumerHandler("handler", "in", s.subscriber(config), handler)
	s.run(router)
	return router
}

func (s *service) declare(queue string) {
	require.NoError(s.t, s.subscriber(millpond.SubscriberConfig{}).SubscribeInitialize(queue))
}

// send publishes to "in" a message for each ID, which is its payload too.
func (s *service) send(ids ...string) {
	var messages []*message.Message
	for _, id := range ids {
		messages = append(messages, message.NewMessage(id, []byte(id)))
	}
	require.NoError(s.t, s.Publisher().Publish("in", messages...))
}

func numbered(n int) []string {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = strconv.Itoa(i)
	}
	return ids
}

func (s *service) of(kind delivery.Kind) []millpond.Outcome {
	return slices.DeleteFunc(s.outcomes.all(), func(o millpond.Outcome) bool { return o.Kind != kind })
}

func (s *service) await(kind delivery.Kind, n int) []millpond.Outcome {
	s.t.Helper()
	s.until(func() bool { return len(s.of(kind)) >= n })
	return s.of(kind)
}

// awaitStates waits for the subscriptions to be in these states, in any order.
func (s *service) awaitStates(want ...health.State) {
	s.t.Helper()
	slices.Sort(want)
	s.until(func() bool {
		var states []health.State
		for _, sub := range s.Health().Subscriptions {
			states = append(states, sub.State)
		}
		slices.Sort(states)
		return slices.Equal(want, states)
	})
}

func (s *service) until(done func() bool) {
	s.t.Helper()
	for deadline := time.Now().Add(testpond.Patience); !done(); time.Sleep(testpond.Tick) {
		if all := s.outcomes.all(); time.Now().After(deadline) {
			var last []string
			for _, o := range all[max(0, len(all)-10):] {
				last = append(last, fmt.Sprint(o.Kind, " ", o.Err))
			}
			require.Failf(s.t, "timed out", "of %d outcomes, the last were %q; health is %+v", len(all), last, s.Health())
		}
	}
}

// list is a slice that is safe for concurrent use.
type list[T any] struct {
	mu    sync.Mutex
	items []T
}

func (l *list[T]) add(item T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.items = append(l.items, item)
}

func (l *list[T]) all() []T {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.items)
}

func instantly(t *testing.T, test func(*testing.T)) { t.Parallel(); synctest.Test(t, test) }

func succeed(*message.Message) error { return nil }
