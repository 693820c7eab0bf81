package deadletter_test

import (
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

var everything deadletter.Filter

// yard is a vhost with a work queue and its DLQ.
type yard struct {
	t          *testing.T
	url        string
	queue, dlq string
	ch         *amqp091.Channel
}

func newYard(t *testing.T) *yard {
	t.Parallel()
	return newYardOn(t, testenv.AMQPURL(t))
}

func newYardOn(t *testing.T, url string) *yard {
	y := &yard{t: t, url: url, queue: testenv.Name(t)}
	y.ch = testenv.Channel(t, y.url)
	require.NoError(t, y.ch.Confirm(false))
	dlq := topology.Scheme{}.DLQ(y.queue)
	y.dlq = dlq.Name
	y.declare(y.queue, nil)
	y.declare(y.dlq, dlq.Arguments)
	return y
}

func (y *yard) declare(name string, arguments amqp091.Table) {
	_, err := y.ch.QueueDeclare(name, true, false, false, false, arguments)
	require.NoError(y.t, err)
}

func (y *yard) open(config deadletter.Config) *deadletter.Client {
	if config.URL == "" {
		config.URL = y.url
	}
	client, err := deadletter.Open(config)
	require.NoError(y.t, err)
	y.t.Cleanup(func() { require.NoError(y.t, client.Close()) })
	return client
}

func (y *yard) source() *deadletter.Source { return y.open(deadletter.Config{}).Source(y.queue) }

func (y *yard) managed() *deadletter.Client {
	return y.open(deadletter.Config{ManagementURL: testenv.ManagementURL(y.t)})
}

func (y *yard) publish(queue string, messages ...amqp091.Publishing) {
	var confirms []*amqp091.DeferredConfirmation
	for _, p := range messages {
		confirm, err := y.ch.PublishWithDeferredConfirm("", queue, false, false, p)
		require.NoError(y.t, err)
		confirms = append(confirms, confirm)
	}
	for _, confirm := range confirms {
		require.True(y.t, confirm.Wait())
	}
}

func (y *yard) parked(d amqp091.Delivery, handler, reason string) amqp091.Publishing {
	record := delivery.Record{Queue: y.queue, Retries: 3, Reason: reason, Handler: handler, Parked: time.Now()}
	return wire.Copy(d, scheduler.WithFailure(record, errors.New(reason)))
}

// park parks messages with the bodies 0 to n-1. Every third has timed out.
func (y *yard) park(n int) {
	messages := make([]amqp091.Publishing, n)
	for i := range messages {
		handler, reason := "billing", fmt.Sprintf("order %d: card declined", i)
		if i%3 == 0 {
			handler, reason = "shipping", fmt.Sprintf("dial 10.0.0.%d:443: Timeout after %dms", i%256, i)
		}
		d := amqp091.Delivery{RoutingKey: y.queue, Body: fmt.Append(nil, i), MessageId: fmt.Sprint("m", i), DeliveryMode: amqp091.Persistent}
		messages[i] = y.parked(d, handler, reason)
	}
	y.publish(y.dlq, messages...)
}

func (y *yard) awaitDepth(queue string, n int) {
	y.t.Helper()
	for deadline := time.Now().Add(testpond.Patience); testenv.Depth(y.t, y.url, queue) != n && time.Now().Before(deadline); {
		time.Sleep(testpond.Tick)
	}
	require.Equal(y.t, n, testenv.Depth(y.t, y.url, queue), "messages ready in %s", queue)
}

func (y *yard) awaitNoConsumers(queue string) {
	require.Eventually(y.t, func() bool {
		q, err := y.ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		return err == nil && q.Consumers == 0 && q.Messages > 0
	}, testpond.Patience, testpond.Tick)
}

func (y *yard) setPolicy(definition map[string]any) {
	testenv.Management(y.t, http.MethodPut, "policies/"+testenv.VHost(y.url)+"/test", map[string]any{"pattern": y.dlq, "definition": definition}, nil)
}

func list(t *testing.T, source *deadletter.Source, filter deadletter.Filter) (messages []deadletter.Message) {
	t.Helper()
	for m, err := range source.List(t.Context(), filter) {
		require.NoError(t, err)
		messages = append(messages, m)
	}
	return messages
}

func ids(messages []deadletter.Message) (ids []string) {
	for _, m := range messages {
		ids = append(ids, m.ID)
	}
	return ids
}

// exotic has every header type and property.
func exotic() amqp091.Delivery {
	return amqp091.Delivery{
		Exchange: "shop", RoutingKey: "order.placed", Body: []byte("\x00\xff\x1b[2J"),
		ContentType: "application/x-test", ContentEncoding: "raw", DeliveryMode: amqp091.Persistent, Priority: 7, CorrelationId: "c",
		ReplyTo: "r", Expiration: "600000", MessageId: "m", Timestamp: time.Unix(1700000000, 0), Type: "t", UserId: "someone", AppId: "a",
		Headers: amqp091.Table{
			"text": "é", "junk": "\xff\x00", "bytes": []byte{0, 1}, "void": nil, "flag": true, "i8": int8(-1), "u8": uint8(200),
			"i16": int16(-2), "i32": int32(-3), "i64": int64(1<<62 + 1), "f32": float32(0.1), "f64": 1e-300,
			"decimal": amqp091.Decimal{Scale: 2, Value: 1999}, "time": time.Unix(1700000001, 0),
			"table": amqp091.Table{"list": []any{"a", int32(1), amqp091.Table{}}}, "CC": []any{"other"},
		},
	}
}
