// Package testpond runs a pond and a router against a real broker, for tests.
package testpond

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Patience and Tick are the arguments of every wait for a condition.
const (
	Patience = 45 * time.Second
	Tick     = 10 * time.Millisecond
)

// QueueConfig is the durable queue preset with work queues of one type, "classic" or "quorum".
func QueueConfig(url, queueType string) amqp.Config {
	config := amqp.NewDurableQueueConfig(url)
	config.Queue.Arguments = amqp091.Table{"x-queue-type": queueType}
	return config
}

// Delayed returns a message whose ID is its payload too, and which waits for d from whenever it is published.
// delay.For would also set a deadline, and a message that is published after that is not delayed at all.
func Delayed(id string, d time.Duration) *message.Message {
	msg := message.NewMessage(id, []byte(id))
	msg.Metadata.Set(delay.DelayedForKey, d.String())
	return msg
}

// EachQueueType runs test in parallel on classic and on quorum work queues.
func EachQueueType(t *testing.T, test func(t *testing.T, config amqp.Config)) {
	t.Parallel()
	for _, queueType := range []string{"classic", "quorum"} {
		t.Run(queueType, func(t *testing.T) {
			t.Parallel()
			test(t, QueueConfig(testenv.AMQPURL(t), queueType))
		})
	}
}

// Service is a pond and a router that end with the test.
type Service struct {
	*millpond.Pond
	Router *message.Router
	URL    string
	// Queue is a name that no other test uses.
	Queue string

	t        testing.TB
	mu       sync.Mutex
	outcomes []millpond.Outcome
}

// New starts a pond, on quorum queues if config.AMQP is unset, and adds its middleware
// to a new router after any outer ones.
func New(t testing.TB, config millpond.Config, outer ...message.HandlerMiddleware) *Service {
	t.Helper()
	if config.AMQP.Connection.AmqpURI == "" {
		config.AMQP = QueueConfig(testenv.AMQPURL(t), "quorum")
	}
	r := &Service{URL: config.AMQP.Connection.AmqpURI, Queue: testenv.Name(t), t: t}
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	hook := config.OnOutcome
	config.OnOutcome = func(outcome millpond.Outcome) {
		r.mu.Lock()
		r.outcomes = append(r.outcomes, outcome)
		r.mu.Unlock()
		if hook != nil {
			hook(outcome)
		}
	}
	var err error
	r.Pond, err = millpond.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	r.Router = message.NewDefaultRouter(watermill.NopLogger{})
	r.Router.AddMiddleware(append(outer, r.Middleware)...)
	return r
}

// Subscriber returns a new subscriber of the pond.
func (r *Service) Subscriber(config millpond.SubscriberConfig) millpond.Subscriber {
	r.t.Helper()
	subscriber, err := r.NewSubscriber(config)
	require.NoError(r.t, err)
	return subscriber
}

// Handle starts the router with one more handler, named "handler", on r.Queue.
func (r *Service) Handle(concurrency int, handler message.NoPublishHandlerFunc) {
	r.t.Helper()
	r.Router.AddConsumerHandler("handler", r.Queue, r.Subscriber(millpond.SubscriberConfig{Concurrency: concurrency}), handler)
	r.Run()
}

// Run starts the router and returns once every handler has subscribed.
func (r *Service) Run() {
	r.t.Helper()
	done := make(chan error, 1)
	go func() { done <- r.Router.Run(context.Background()) }()
	select {
	case <-r.Router.Running():
		r.t.Cleanup(func() {
			require.NoError(r.t, r.Router.Close())
			require.NoError(r.t, <-done)
		})
	case err := <-done:
		require.NoError(r.t, err)
	}
}

// Send publishes a new message for each payload.
func (r *Service) Send(topic string, payloads ...string) {
	r.t.Helper()
	messages := make([]*message.Message, len(payloads))
	for i, payload := range payloads {
		messages[i] = message.NewMessage(watermill.NewUUID(), []byte(payload))
	}
	require.NoError(r.t, r.Publisher().Publish(topic, messages...))
}

// Outcomes returns the outcomes of one kind so far.
func (r *Service) Outcomes(kind delivery.Kind) []millpond.Outcome {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.outcomes), func(o millpond.Outcome) bool { return o.Kind != kind })
}

// Await waits for at least n outcomes of one kind, and returns them.
func (r *Service) Await(kind delivery.Kind, n int) []millpond.Outcome {
	r.t.Helper()
	for deadline := time.Now().Add(Patience); len(r.Outcomes(kind)) < n; time.Sleep(Tick) {
		if time.Now().After(deadline) {
			r.mu.Lock()
			last := slices.Clone(r.outcomes[max(0, len(r.outcomes)-5):])
			r.mu.Unlock()
			require.Failf(r.t, "timed out", "%d of %d outcomes %q; the last were %+v", len(r.Outcomes(kind)), n, kind, last)
		}
	}
	return r.Outcomes(kind)
}

// AwaitDepth waits until a queue has exactly n ready messages; -1 means that it is missing.
func (r *Service) AwaitDepth(queue string, n int) {
	r.t.Helper()
	for deadline := time.Now().Add(Patience); ; time.Sleep(5 * Tick) {
		if depth := testenv.Depth(r.t, r.URL, queue); depth == n || time.Now().After(deadline) {
			require.Equal(r.t, n, depth, "messages ready in %s", queue)
			return
		}
	}
}
