package integration

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
)

func givingUp(action poison.Action) millpond.Policy {
	policy := withSteps(10 * ms)
	policy.Poison.Action = action
	return policy
}

func TestRejectKeepsTheOriginalRoutingKeyAndParksWhatNoQueueTakes(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		name := testenv.Name(t)
		config := amqp.NewDurableTopicConfig(testenv.AMQPURL(t), name, name)
		config.Queue.Arguments = amqp091.Table{"x-dead-letter-exchange": "amq.direct"}
		r := testpond.New(t, millpond.Config{AMQP: config, Default: givingUp(poison.Reject)})
		declare(t, r, r.Queue, nil)
		require.NoError(t, testenv.Channel(t, r.URL).QueueBind(r.Queue, name+".bound", "amq.direct", false, nil))
		r.Router.AddConsumerHandler("handler", "#", subscribe(r, config), failAlways)
		r.Run()
		r.Send(name+".bound", "kept by the exchange")
		r.Send(name+".unbound", "kept by us")

		rejected := testenv.Take(t, r.URL, r.Queue)
		assert.Equal(t, "kept by the exchange", string(rejected.Body))
		assert.Subset(t, rejected.Headers["x-death"].([]any)[0], amqp091.Table{"reason": "rejected", "queue": name})
		assert.Equal(t, "kept by us", string(testenv.Take(t, r.URL, name+".dlq").Body))
	})
}

func TestRepublishKeepsTheMessageWholeAndItsReaderParksInsteadOfLooping(t *testing.T) {
	t.Parallel()
	errorQueue := testenv.Name(t)
	r := testpond.New(t, millpond.Config{Default: givingUp(poison.Republish(errorQueue))})
	var calls testpond.Calls
	r.Router.AddConsumerHandler("reader", errorQueue, r.Subscriber(millpond.SubscriberConfig{}), func(msg *message.Message) error {
		calls.Add(msg)
		assert.Subset(t, msg.Metadata, message.Metadata{"reason_poisoned": "boom", "handler_poisoned": "handler"})
		return errBoom
	})
	r.Handle(1, failAlways)
	sent := typedMessage()
	sendRaw(t, r, sent)

	assertIntact(t, sent, testenv.Take(t, r.URL, errorQueue+".dlq"))
	calls.AssertGaps(t, string(sent.Body), 10*ms)
}

func TestAMessageThatTheDLQRefusesIsParkedLaterWithNoExtraCall(t *testing.T) {
	t.Parallel()
	config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
	config.Queue.Arguments["x-delivery-limit"] = 1 // two requeues would drop it
	r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(10 * ms)})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		calls.Add(msg)
		return errBoom
	})
	policy := "/policies/" + testenv.VHost(r.URL) + "/" + r.Queue
	testenv.Management(t, "PUT", policy, map[string]any{"pattern": r.Queue + `\.dlq$`, "definition": map[string]any{"max-length": 1}}, nil)
	require.Eventually(t, func() bool {
		return r.Publisher().Publish(r.Queue+".dlq", message.NewMessage("filler", nil)) != nil
	}, testpond.Patience, testpond.Tick)
	r.Send(r.Queue, "job")
	assert.ErrorContains(t, r.Await(delivery.PutOff, 3)[0].Err, "cannot park yet")

	_, err := testenv.Channel(t, r.URL).QueuePurge(r.Queue+".dlq", false)
	require.NoError(t, err)
	parked := testenv.Take(t, r.URL, r.Queue+".dlq")
	assert.Equal(t, []any{"job", "boom"}, []any{string(parked.Body), parked.Headers["reason_poisoned"]})
	calls.AssertGaps(t, "job", 10*ms)
}

func TestAParkedMessageMovedBackAsItIsGetsAFreshBudget(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(10*ms, 10*ms)})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		calls.Add(msg)
		assert.Empty(t, msg.Metadata)
		return errBoom
	})
	r.Send(r.Queue, "job")
	sendRaw(t, r, wire.Publishing(testenv.Take(t, r.URL, r.Queue+".dlq")))

	r.Await(delivery.Parked, 2)
	assert.Len(t, calls.Of("job"), 6)
}

func TestAnErrorTopicThatRoutesBackToItsQueueDoesNotSpin(t *testing.T) {
	t.Parallel()
	name := testenv.Name(t)
	policy := withSteps()
	policy.Poison.Action = poison.Republish("errors")
	r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableTopicConfig(testenv.AMQPURL(t), name, name), Default: policy})
	var calls testpond.Calls
	r.Router.AddConsumerHandler("handler", "#", r.Subscriber(millpond.SubscriberConfig{}), func(msg *message.Message) error {
		calls.Add(msg)
		return errBoom
	})
	r.Run()
	r.Send("orders", "job")

	r.Await(delivery.Parked, 2)
	times := calls.Of("job")
	assert.GreaterOrEqual(t, times[1].Sub(times[0]), time.Second)
}
