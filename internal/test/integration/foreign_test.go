package integration

import (
	"errors"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/rabbitmq"
)

// sendRaw publishes to the test pond's queue as a plain amqp091-go client does.
func sendRaw(t *testing.T, r *testpond.Service, publishings ...amqp091.Publishing) {
	t.Helper()
	ch := testenv.Channel(t, r.URL)
	for _, p := range publishings {
		require.NoError(t, ch.Publish("", r.Queue, false, false, p))
	}
}

func failAlways(*message.Message) error { return errBoom }

func typedMessage() amqp091.Publishing {
	return amqp091.Publishing{
		Headers: amqp091.Table{
			"int": int32(7), "long": int64(1) << 40, "flag": true, "real": 1.5, "bytes": []byte{0, 0xff}, "nothing": nil,
			"when": time.Unix(1_700_000_000, 0), "list": []any{"a", int32(1)}, "table": amqp091.Table{"inner": int64(2)},
			amqp.DefaultMessageUUIDHeaderKey: int64(42),
		},
		ContentType: "application/x-thing", ContentEncoding: "gzip", DeliveryMode: amqp091.Persistent, Priority: 3,
		CorrelationId: "flow", ReplyTo: "replies", MessageId: "id", Timestamp: time.Unix(1_600_000_000, 0),
		Type: "thing.made", AppId: "spring", Body: []byte("\x00\xffbody"),
	}
}

func assertIntact(t *testing.T, want amqp091.Publishing, got amqp091.Delivery) {
	t.Helper()
	for key, value := range want.Headers {
		assert.Contains(t, got.Headers, key)
		assert.Equal(t, value, got.Headers[key], key)
	}
	assert.Equal(t,
		[]any{want.ContentType, want.ContentEncoding, want.DeliveryMode, want.Priority, want.CorrelationId, want.ReplyTo, want.MessageId, want.Timestamp, want.Type, want.AppId, want.Body},
		[]any{got.ContentType, got.ContentEncoding, got.DeliveryMode, got.Priority, got.CorrelationId, got.ReplyTo, got.MessageId, got.Timestamp, got.Type, got.AppId, got.Body})
}

func TestAForeignMessageStaysItselfThroughRetriesAndParking(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(20*ms, 20*ms)})
		sent := typedMessage()
		r.Handle(1, func(msg *message.Message) error {
			if len(msg.Payload) == 0 {
				return nil
			}
			received, _ := rabbitmq.Received(msg.Context())
			assertIntact(t, sent, received)
			assert.Equal(t, []string{"42", "7", `["a",1]`}, []string{msg.UUID, msg.Metadata["int"], msg.Metadata["list"]})
			// None of this may reach the copy.
			clear(msg.Payload)
			msg.Metadata.Set("int", "changed")
			return errBoom
		})
		sendRaw(t, r, sent, amqp091.Publishing{})

		r.Await(delivery.Handled, 1)
		assertIntact(t, sent, testenv.Take(t, r.URL, r.Queue+".dlq"))
		assert.Len(t, r.Outcomes(delivery.Retried), 2)
	})
}

type pickyMarshaler struct{ amqp.DefaultMarshaler }

func (m pickyMarshaler) Unmarshal(d amqp091.Delivery) (*message.Message, error) {
	switch string(d.Body) {
	case "garbled":
		return nil, errors.New("not my format")
	case "explosive":
		panic("marshaler bug")
	}
	msg, err := m.DefaultMarshaler.Unmarshal(d)
	if err == nil {
		msg.Metadata.Set("route", d.Exchange+" "+d.RoutingKey)
	}
	return msg, err
}

func TestAMessageThatTheUsersMarshalerRefusesIsParkedAsItCame(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		config := testpond.QueueConfig(testenv.AMQPURL(t), "quorum")
		config.Marshaler = pickyMarshaler{}
		r := testpond.New(t, millpond.Config{AMQP: config})
		r.Router.AddConsumerHandler("handler", r.Queue, subscribe(r, config), func(msg *message.Message) error {
			assert.Equal(t, "fine", string(msg.Payload))
			return nil
		})
		r.Run()
		sent := typedMessage()
		sent.Body = []byte("garbled")
		sendRaw(t, r, sent)
		parked := testenv.Take(t, r.URL, r.Queue+".dlq")
		assertIntact(t, sent, parked)
		assert.Contains(t, parked.Headers["reason_poisoned"], "not my format")

		r.Send(r.Queue, "explosive", "fine")
		assert.Contains(t, testenv.Take(t, r.URL, r.Queue+".dlq").Headers["reason_poisoned"], "marshaler bug")
		r.Await(delivery.Handled, 1)
	})
}

func TestTheUsersMarshalerSeesTheOriginalRouteOnEveryAttempt(t *testing.T) {
	eachSubscriber(t, func(t *testing.T, subscribe subscribeFunc) {
		name := testenv.Name(t)
		config := amqp.NewDurableTopicConfig(testenv.AMQPURL(t), name, name)
		config.Marshaler = pickyMarshaler{}
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(20*ms, 20*ms)})
		r.Router.AddConsumerHandler("handler", "order.#", subscribe(r, config), func(msg *message.Message) error {
			assert.Equal(t, message.Metadata{"route": name + " order.eu.paid"}, msg.Metadata)
			return errBoom
		})
		r.Run()
		r.Send("order.eu.paid", "order")

		assert.Equal(t, 2, r.Await(delivery.Parked, 1)[0].Retry)
	})
}

func TestUserIDExpirationAndCCAreSetAsideOnACopy(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(2500 * ms)})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		calls.Add(msg)
		received, _ := rabbitmq.Received(msg.Context())
		assert.Equal(t, []any{r.Queue, "2000", []any{r.Queue + "-cc"}}, []any{received.UserId, received.Expiration, received.Headers["CC"]})
		return errBoom
	})
	other := testenv.Channel(t, newLogin(t, r.URL, r.Queue, ".*"))
	_, err := other.QueueDeclare(r.Queue+"-cc", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, other.Publish("", r.Queue, false, false, amqp091.Publishing{
		UserId: r.Queue, Expiration: "2000", Headers: amqp091.Table{"CC": []any{r.Queue + "-cc"}}, Body: []byte("job"),
	}))

	r.Await(delivery.Parked, 1)
	calls.AssertGaps(t, "job", 2500*ms)
	parked := testenv.Take(t, r.URL, r.Queue+".dlq")
	assert.Empty(t, parked.Expiration, "it would expire out of the DLQ")
	assert.Equal(t, "2000", parked.Headers["millpond-expiration"])
	r.AwaitDepth(r.Queue+"-cc", 0) // its one copy has expired, and none was added
}

func TestJunkInOurOwnHeadersGivesAFiniteNumberOfCalls(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: withSteps(10*ms, 10*ms)})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		calls.Add(msg)
		return errBoom
	})
	junk := map[string]any{"word": "many", "negative": "-5", "huge": "99999999999999999999999", "long": int64(1) << 62, "table": amqp091.Table{}}
	for name, value := range junk {
		sendRaw(t, r, amqp091.Publishing{Body: []byte(name), Headers: amqp091.Table{
			"millpond-queue": r.Queue, "millpond-retries": value, "millpond-history": value, "millpond-first-failed": value,
			"millpond-put-offs": value, "x-death": "junk",
		}})
	}

	r.Await(delivery.Parked, len(junk))
	for name, want := range map[string]int{"word": 3, "negative": 3, "table": 3, "huge": 1, "long": 1} {
		assert.Len(t, calls.Of(name), want, name)
	}
}

func TestFiftyHugeErrorsLeaveSmallHeaders(t *testing.T) {
	t.Parallel()
	delays := make([]time.Duration, 50)
	for i := range delays {
		delays[i] = ms
	}
	r := testpond.New(t, millpond.Config{Default: withSteps(delays...)})
	r.Handle(1, func(*message.Message) error { return errors.New(strings.Repeat("é\xff<", 250_000)) })
	r.Send(r.Queue, "job")

	parked := testenv.Take(t, r.URL, r.Queue+".dlq")
	assert.Equal(t, "50", parked.Headers["millpond-retries"])
	size := 0
	for key, value := range parked.Headers {
		text, _ := value.(string)
		size += len(key) + len(text)
	}
	assert.Less(t, size, 14_000)
	assert.True(t, strings.HasSuffix(parked.Headers["reason_poisoned"].(string), "…"))
}

func TestAMessageWithNoRoomForOurHeadersIsParkedWhole(t *testing.T) {
	testpond.EachQueueType(t, func(t *testing.T, config amqp.Config) {
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(10 * ms)})
		r.Handle(1, func(msg *message.Message) error {
			if string(msg.Payload) == "next" {
				return nil
			}
			return errBoom
		})
		for _, size := range []int{120_000, 130_900} {
			big := strings.Repeat("h", size)
			sendRaw(t, r, amqp091.Publishing{Headers: amqp091.Table{"big": big}, Body: []byte("body")})
			parked := testenv.Take(t, r.URL, r.Queue+".dlq")
			assert.Equal(t, big, parked.Headers["big"])
			assert.Equal(t, "body", string(parked.Body))
		}
		r.Send(r.Queue, "next")
		r.Await(delivery.Handled, 1)
	})
}

func TestStockWatermillPeersInteroperateBothWays(t *testing.T) {
	t.Parallel()
	config := testpond.QueueConfig(testenv.AMQPURL(t), "classic")
	r := testpond.New(t, millpond.Config{AMQP: config})
	r.Router.AddHandler("relay", r.Queue, r.Subscriber(millpond.SubscriberConfig{}), r.Queue+"-out", r.Publisher(), message.PassthroughHandler)
	r.Run()
	stockSubscriber, err := amqp.NewSubscriber(config, watermill.NopLogger{})
	require.NoError(t, err)
	defer stockSubscriber.Close()
	out, err := stockSubscriber.Subscribe(t.Context(), r.Queue+"-out")
	require.NoError(t, err)
	stockPublisher, err := amqp.NewPublisher(config, watermill.NopLogger{})
	require.NoError(t, err)
	defer stockPublisher.Close()

	sent := message.NewMessage("id", []byte("payload"))
	sent.Metadata.Set("tenant", "acme")
	require.NoError(t, stockPublisher.Publish(r.Queue, sent))

	got := <-out
	got.Ack()
	maps.DeleteFunc(got.Metadata, func(key, _ string) bool { return strings.HasPrefix(key, delivery.CauseKey) })
	assert.True(t, sent.Equals(got), "got %+v", got)
}
