package integration

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func TestCloseDuringTheLastAttemptParksNothing(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps()})
		started := make(chan struct{}, 10)
		r.Router.AddConsumerHandler("handler", r.Queue, subscribe(r, config), func(msg *message.Message) error {
			started <- struct{}{}
			<-msg.Context().Done()
			return errBoom
		})
		r.Run()
		r.Send(r.Queue, "job")
		<-started
		require.NoError(t, r.Router.Close())

		r.AwaitDepth(r.Queue, 1)
		assert.Equal(t, 0, testenv.Depth(t, r.URL, r.Queue+".dlq"))
		assert.Empty(t, r.Outcomes(delivery.Parked))
	})
}

// closable fails once closed, as a stock publisher does.
type closable struct {
	message.Publisher
	closed chan struct{}
}

func (c closable) Publish(topic string, messages ...*message.Message) error {
	if len(c.closed) > 0 {
		return errBoom
	}
	return c.Publisher.Publish(topic, messages...)
}

func (c closable) Close() error {
	c.closed <- struct{}{}
	return nil
}

func TestCloseLetsASlowHandlerFinishAndPublishItsOutput(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		config.Consume.Qos.PrefetchCount = 10
		r := testpond.New(t, millpond.Config{AMQP: config})
		declare(t, r, r.Queue+"-out", nil)
		shared := closable{r.Publisher(), make(chan struct{}, 2)}
		started := make(chan struct{}, 10)
		r.Router.AddHandler("idle", r.Queue+"-idle", r.Subscriber(millpond.SubscriberConfig{}), "", shared, message.PassthroughHandler)
		r.Router.AddHandler("slow", r.Queue, r.Subscriber(millpond.SubscriberConfig{}), r.Queue+"-out", shared, func(msg *message.Message) ([]*message.Message, error) {
			started <- struct{}{}
			select { // the work outlasts the start of the shutdown
			case <-time.After(2 * time.Second):
			case <-msg.Context().Done():
				return nil, msg.Context().Err()
			}
			return []*message.Message{msg}, nil
		})
		r.Run()
		r.Send(r.Queue, "running", "unstarted", "unstarted")
		<-started
		require.NoError(t, r.Router.Close())

		assert.Len(t, r.Outcomes(delivery.Handled), 1)
		r.AwaitDepth(r.Queue+"-out", 1)
		r.AwaitDepth(r.Queue, 2)
	})
}

func TestStoppingOneHandlerLeavesItsSiblingRunning(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(10 * ms)})
	declare(t, r, r.Queue+"-out", nil)
	subscriber := r.Subscriber(millpond.SubscriberConfig{})
	sibling := r.Router.AddHandler("stops", r.Queue+"-a", subscriber, r.Queue+"-out", r.Publisher(), message.PassthroughHandler)
	r.Router.AddHandler("stays", r.Queue, subscriber, r.Queue+"-out", r.Publisher(), func(msg *message.Message) ([]*message.Message, error) {
		return []*message.Message{msg}, failOnce(msg)
	})
	r.Run()
	sibling.Stop()
	<-sibling.Stopped()

	r.Send(r.Queue, "job")
	r.AwaitDepth(r.Queue+"-out", 1)
}

func TestAJobThatOutlastsEveryCleanShutdownIsNeverParked(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		r := testpond.New(t, millpond.Config{AMQP: config})
		declare(t, r, r.Queue, config.Queue.Arguments)
		r.Send(r.Queue, "long job")
		for range 7 { // one more than the crashes that park a message
			subscriber := r.Subscriber(millpond.SubscriberConfig{DrainTimeout: 10 * ms})
			messages, err := subscriber.Subscribe(t.Context(), r.Queue)
			require.NoError(t, err)
			select {
			case <-messages:
			case <-time.After(testpond.Patience):
				require.Fail(t, "not delivered", "parked: %v", r.Outcomes(delivery.Parked))
			}
			require.NoError(t, subscriber.Close())
		}
		r.AwaitDepth(r.Queue, 1)
	})
}

func TestStoppingOneHandlerOfAnExclusiveQueueKeepsItsWaitingRetries(t *testing.T) {
	t.Parallel()
	config := amqp.NewNonDurableQueueConfig(testenv.AMQPURL(t))
	config.Queue.Exclusive = true
	r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(2 * time.Second)})
	subscriber := r.Subscriber(millpond.SubscriberConfig{})
	stops := r.Router.AddConsumerHandler("stops", r.Queue, subscriber, failOnce)
	r.Router.AddConsumerHandler("stays", r.Queue, subscriber, failOnce)
	r.Run()
	r.Send(r.Queue, numbered(6)...)
	r.Await(delivery.Retried, 6)
	stops.Stop()
	r.Await(delivery.Handled, 6)
}

func TestACleanStopHandsUntriedSuspectsBackToTheWorkQueue(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{})
	subscriber := r.Subscriber(millpond.SubscriberConfig{DrainTimeout: 10 * ms})
	messages, err := subscriber.Subscribe(t.Context(), r.Queue)
	require.NoError(t, err)
	for range 5 {
		sendRaw(t, r, suspect(r))
	}
	r.Await(delivery.PutOff, 5)
	<-messages // one is on trial, and never settled
	require.NoError(t, subscriber.Close())

	r.AwaitDepth(r.Queue, 5)
	assert.Equal(t, "2", testenv.Take(t, r.URL, r.Queue).Headers["millpond-suspicions"])
}

func TestRestartsLoseNothingUnderAPolicysDeliveryLimit(t *testing.T) {
	t.Parallel()
	const total = 10
	config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
	config.Consume.Qos.PrefetchCount = total
	r := testpond.New(t, millpond.Config{AMQP: config})
	testenv.SetPolicy(t, r.URL, "limit", "^"+r.Queue+"$", 0, testenv.Policy{"delivery-limit": 3})
	declare(t, r, r.Queue, config.Queue.Arguments)
	r.Send(r.Queue, numbered(total)...)

	var handled []string
	for more := true; more && len(handled) < total; { // each run handles one message, and stops cleanly
		subscriber := r.Subscriber(millpond.SubscriberConfig{})
		ctx, stop := context.WithCancel(t.Context())
		messages, err := subscriber.Subscribe(ctx, r.Queue)
		require.NoError(t, err)
		var msg *message.Message
		select {
		case msg = <-messages:
		case <-time.After(testpond.Patience):
		}
		stop()
		if more = msg != nil; more {
			handled = append(handled, string(msg.Payload))
			msg.Ack()
		}
		require.NoError(t, subscriber.Close())
	}
	slices.Sort(handled)
	assert.Equal(t, numbered(total), handled)
}
