package integration

import (
	"errors"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/rabbitmq"
)

// announcing returns a handler whose one output has its input's payload, and a new UUID each time.
func announcing(calls *testpond.Calls) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		calls.Add(msg)
		return []*message.Message{message.NewMessage(watermill.NewUUID(), msg.Payload)}, nil
	}
}

// awaitParked waits for n dead letters of r.Queue, and returns them with their source.
func awaitParked(t *testing.T, r *testpond.Service, n int) (*deadletter.Source, []deadletter.Message) {
	t.Helper()
	r.AwaitDepth(r.Queue+".dlq", n)
	client, err := deadletter.Open(deadletter.Config{URL: r.URL})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, client.Close()) })
	source := client.Source(r.Queue)
	var parked []deadletter.Message
	for m, err := range source.List(t.Context(), deadletter.Filter{}) {
		require.NoError(t, err)
		parked = append(parked, m)
	}
	require.Len(t, parked, n)
	return source, parked
}

func assertNoInputFailed(t *testing.T, r *testpond.Service) {
	t.Helper()
	for _, kind := range []delivery.Kind{delivery.Retried, delivery.PutOff, delivery.Parked, delivery.Interrupted} {
		assert.Empty(t, r.Outcomes(kind), kind)
	}
}

func TestAnUnroutableOutputIsParkedAndItsReplayIsHandledOnce(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		r := testpond.New(t, millpond.Config{Handlers: map[string]millpond.Policy{
			"mail": {Dedup: dedup.Config{Store: dedup.NewMemoryStore(100)}},
		}})
		fanout := amqp.NewDurablePubSubConfig(r.URL, amqp.GenerateQueueNameTopicNameWithSuffix("mail"))
		events, err := r.NewPublisher(millpond.PublisherConfig{AMQP: fanout})
		require.NoError(t, err)
		var charges, mails testpond.Calls
		r.Router.AddHandler("billing", r.Queue, subscribe(r, testpond.QueueConfig(r.URL, "quorum")), "charged", events, announcing(&charges))
		r.Run()

		order := message.NewMessage("order", []byte("tea"))
		require.NoError(t, r.Publisher().Publish(r.Queue, order))
		r.Await(delivery.Handled, 1)
		assert.Len(t, charges.Of("tea"), 1)
		reports := r.Outcomes(delivery.OutputParked)
		require.Len(t, reports, 1)
		assert.ErrorIs(t, reports[0].Err, rabbitmq.ErrUnroutable)
		assert.Equal(t, []string{"billing", r.Queue}, []string{reports[0].Handler, reports[0].Queue})

		// Billing has no dedup, so a resent order parks a second copy of its event.
		require.NoError(t, r.Publisher().Publish(r.Queue, order, message.NewMessage("another order", []byte("tea"))))
		r.Await(delivery.Handled, 3)
		source, parked := awaitParked(t, r, 3)
		for _, m := range parked {
			assert.True(t, m.Output)
			assert.Equal(t, []string{"tea", "billing", "charged", "charged"}, []string{string(m.Body), m.Handler, m.Topic, m.Exchange})
			assert.Contains(t, m.Reason, `topic "charged"`)
			assert.Contains(t, m.Reason, "NO_ROUTE")
		}

		r.Router.AddConsumerHandler("mail", "charged", subscribe(r, fanout), func(msg *message.Message) error {
			mails.Add(msg)
			return nil
		})
		require.NoError(t, r.Router.RunHandlers(t.Context()))
		_, err = source.Replay(t.Context(), deadletter.Filter{}, deadletter.ReplayOptions{})
		require.NoError(t, err)
		r.Await(delivery.Handled, 5)
		r.Await(delivery.Duplicate, 1)
		assert.Len(t, mails.Of("tea"), 2, "one for each order")
		assert.Len(t, charges.Of("tea"), 3, "a replayed output does not go to the handler that returned it")
		r.AwaitDepth(r.Queue+".dlq", 0)
		assertNoInputFailed(t, r)
	})
}

func TestAnOutputThatAFullQueueRefusesIsSentAgainWithNoSecondCall(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		var logs logBuffer
		r := testpond.New(t, millpond.Config{Logger: logs.logger()})
		declare(t, r, "full", amqp091.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
		r.Send("full", "filler")
		var calls testpond.Calls
		r.Router.AddHandler("billing", r.Queue, subscribe(r, testpond.QueueConfig(r.URL, "quorum")), "full", r.Publisher(), announcing(&calls))
		r.Run()
		r.Send(r.Queue, "tea")

		require.Eventually(t, func() bool { return strings.Contains(logs.String(), "sending it again") }, testpond.Patience, testpond.Tick)
		assert.Empty(t, r.Outcomes(delivery.Handled), "the input is not done until its output is safe")
		assert.Equal(t, "filler", string(testenv.Take(t, r.URL, "full").Body))
		r.Await(delivery.Handled, 1)
		assert.Equal(t, "tea", string(testenv.Take(t, r.URL, "full").Body))
		assert.Zero(t, testenv.Depth(t, r.URL, "full"))
		assert.Len(t, calls.Of("tea"), 1)
		assert.Empty(t, r.Outcomes(delivery.OutputParked))
		assertNoInputFailed(t, r)
	})
}

func TestAnOutputThatTheBrokerRejectsForGoodIsParked(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		r := testpond.New(t, millpond.Config{})
		// No client may publish to an internal exchange.
		config := amqp.NewDurablePubSubConfig(r.URL, nil)
		config.Exchange.Internal = true
		events, err := r.NewPublisher(millpond.PublisherConfig{AMQP: config})
		require.NoError(t, err)
		var calls testpond.Calls
		r.Router.AddHandler("billing", r.Queue, subscribe(r, testpond.QueueConfig(r.URL, "quorum")), "charged", events, announcing(&calls))
		r.Run()
		r.Send(r.Queue, "tea")

		r.Await(delivery.Handled, 1)
		_, parked := awaitParked(t, r, 1)
		assert.True(t, parked[0].Output)
		assert.Contains(t, parked[0].Reason, "internal exchange 'charged'")
		assert.Len(t, calls.Of("tea"), 1)
		assertNoInputFailed(t, r)
	})
}

func TestAnOutputThatCannotBeKeptFailsItsInputWithTheRealError(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		r := testpond.New(t, millpond.Config{Default: withSteps(10 * ms)})
		declare(t, r, "charged", nil)
		var calls testpond.Calls
		subscriber := subscribe(r, testpond.QueueConfig(r.URL, "quorum"))
		r.Router.AddHandler("billing", r.Queue, subscriber, "charged", r.Publisher(), func(msg *message.Message) ([]*message.Message, error) {
			calls.Add(msg)
			event := message.NewMessage(watermill.NewUUID(), nil)
			event.Metadata.Set("receipt", strings.Repeat("x", 200_000)) // past a frame, so no DLQ could take it either
			return []*message.Message{event}, nil
		})
		r.Run()
		r.Send(r.Queue, "tea")

		r.Await(delivery.Parked, 1)
		_, parked := awaitParked(t, r, 1)
		assert.False(t, parked[0].Output)
		assert.Regexp(t, `topic "charged".*headers.*the limit is`, parked[0].Reason)
		assert.Len(t, calls.Of("tea"), 2)
	})
}

// toCaller publishes to the reply-to address of the request that is being handled, whatever the topic.
type toCaller struct{ message.Publisher }

func (p toCaller) Publish(_ string, answers ...*message.Message) error {
	request, ok := rabbitmq.Received(answers[0].Context())
	if !ok {
		return errors.New("the answer has no request")
	}
	return p.Publisher.Publish(request.ReplyTo, answers...)
}

func TestADirectReplyArrivesOnceAndNothingIsParked(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		r := testpond.New(t, millpond.Config{})
		replies := toCaller{r.Publisher()}
		r.Router.AddHandler("answer", r.Queue, subscribe(r, testpond.QueueConfig(r.URL, "quorum")), "caller", replies, func(msg *message.Message) ([]*message.Message, error) {
			answer := message.NewMessageWithContext(msg.Context(), watermill.NewUUID(), msg.Payload)
			if string(msg.Payload) == "published" {
				return nil, replies.Publish("caller", answer)
			}
			return []*message.Message{answer}, nil
		})
		r.Run()

		const address = "amq.rabbitmq.reply-to"
		caller := testenv.Channel(t, r.URL)
		answers, err := caller.Consume(address, "", true, false, false, false, nil)
		require.NoError(t, err)
		// A repeat would come before the next request's answer.
		for i, request := range []string{"returned", "published", "last"} {
			require.NoError(t, caller.Publish("", r.Queue, false, false, amqp091.Publishing{ReplyTo: address, Body: []byte(request)}))
			r.Await(delivery.Handled, i+1)
			require.Eventually(t, func() bool {
				select {
				case answer := <-answers:
					assert.Equal(t, request, string(answer.Body))
					return true
				default:
					return false
				}
			}, testpond.Patience, testpond.Tick)
		}
		assert.Empty(t, r.Outcomes(delivery.OutputParked))
		assert.Zero(t, testenv.Depth(t, r.URL, r.Queue+".dlq"))
		assertNoInputFailed(t, r)
	})
}
