package deadletter_test

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

const springStack = "org.springframework.amqp.rabbit.support.ListenerExecutionFailedException: " +
	"Listener method 'public void shop.Billing.charge(java.lang.String) throws java.io.IOException' threw exception\n" +
	"\tat org.springframework.Adapter.invoke(Adapter.java:1)\nCaused by: java.io.IOException: declined\n\tat shop.Billing.charge(Billing.java:9)\n"

func spring(exchange, routingKey string) amqp091.Table {
	return amqp091.Table{
		"x-exception-message": "declined", "x-exception-stacktrace": springStack, "x-original-exchange": exchange, "x-original-routingKey": routingKey,
	}
}

func TestOtherFrameworksErrorQueuesAreReadAndReplayed(t *testing.T) {
	y := newYard(t)
	failed := time.Date(2026, 1, 31, 9, 0, 0, 123456000, time.UTC)
	// A quorum queue, so that looking replaces each message with a copy that must read the same.
	errorQueue := y.queue + ".errors"
	y.declare(errorQueue, amqp091.Table{"x-queue-type": "quorum"})
	source := y.open(deadletter.Config{}).Foreign(errorQueue)
	rejectedLater := spring("", "elsewhere")
	rejectedLater["x-death"] = []any{amqp091.Table{
		"queue": y.queue, "reason": "rejected", "count": int64(1), "time": failed, "exchange": "", "routing-keys": []any{y.queue},
	}}
	for name, c := range map[string]struct {
		via             string
		headers         amqp091.Table
		reason, handler string
		retries         int
		parked          time.Time
		kept            []string
	}{
		"MassTransit": {"renamed_error", amqp091.Table{
			"MT-Reason": "fault", "MT-Fault-ExceptionType": "System.TimeoutException", "MT-Fault-Message": "declined", "MT-Fault-StackTrace": "   at A()\r\n   at B()",
			"MT-Fault-InputAddress": "rabbitmq://localhost/shop/" + y.queue + "?bind=true", "MT-Fault-Timestamp": "2026-01-31T09:00:00.1234560Z",
			"MT-Fault-ConsumerType": "Shop.Billing", "MT-Fault-MessageType": "Shop.Order", "MT-Fault-RetryCount": int32(3), "MT-Redelivery-Count": int32(2),
			"MT-Fault-Address": "rabbitmq://localhost/faults",
		}, "System.TimeoutException: declined\n   at A()\n   at B()", "Shop.Billing", 5, failed, []string{"MT-Fault-Address"}},
		"MassTransit with no address": {via: y.queue + "_error", headers: amqp091.Table{"MT-Reason": "fault", "MT-Fault-Message": "declined"}, reason: "declined"},
		"MassTransit skipped":         {via: y.queue + "_skipped", headers: amqp091.Table{"MT-Reason": "dead-letter"}, reason: "skipped by MassTransit: no consumer took it"},
		"NServiceBus": {"error", amqp091.Table{
			"NServiceBus.FailedQ": y.queue, "NServiceBus.TimeOfFailure": "2026-01-31 09:00:00:123456 Z", "NServiceBus.ProcessingEndpoint": "Billing",
			"NServiceBus.ExceptionInfo.ExceptionType": "System.Exception", "NServiceBus.ExceptionInfo.Message": "declined", "NServiceBus.ExceptionInfo.HelpLink": nil,
		}, "System.Exception: declined", "Billing", 0, failed, []string{"NServiceBus.ProcessingEndpoint"}},
		"Spring": {via: "error", headers: spring("", y.queue), reason: "java.io.IOException: declined\n" + strings.TrimSpace(springStack), handler: "shop.Billing.charge"},
		"rejected after a shovel": {
			via: "error", headers: rejectedLater, reason: "dead-lettered by the broker: rejected", parked: failed.Truncate(time.Second), kept: slices.Collect(maps.Keys(spring("", ""))),
		},
	} {
		require.NoError(t, y.ch.ExchangeDeclare(c.via, "fanout", false, false, false, false, nil))
		require.NoError(t, y.ch.QueueBind(errorQueue, "", c.via, false, nil))
		require.NoError(t, y.ch.Publish(c.via, "", false, false, amqp091.Publishing{Headers: c.headers, Body: []byte(name)}))
		y.awaitDepth(errorQueue, 1)
		for range 3 {
			m := list(t, source, everything)[0]
			assert.Equal(t, []any{c.reason, c.handler, y.queue, c.retries, c.parked}, []any{m.Reason, m.Handler, m.Queue, m.Retries, m.Parked.UTC()}, name)
		}
		_, err := source.Replay(t.Context(), everything, deadletter.ReplayOptions{})
		require.NoError(t, err, name)
		d := testenv.Take(t, y.url, y.queue)
		maps.DeleteFunc(d.Headers, func(name string, _ any) bool { return strings.HasPrefix(name, "millpond-") })
		assert.Equal(t, name, string(d.Body))
		assert.ElementsMatch(t, c.kept, slices.Collect(maps.Keys(d.Headers)), name)
	}
}

func TestSpringsMessageGoesOnlyToTheOneQueueThatItsRouteReaches(t *testing.T) {
	y := newYard(t)
	errorQueue, other := y.queue+".errors", y.queue+".other"
	y.declare(errorQueue, nil)
	y.declare(other, nil)
	for _, b := range [][3]string{
		{y.queue, "order.#", "amq.topic"}, {y.queue, "*.placed", "amq.topic"}, {other, "#.paid.*", "amq.topic"},
		{y.queue, "order", "amq.direct"}, {other, "#", "amq.direct"}, {y.queue, "", "amq.fanout"}, {other, "", "amq.fanout"},
	} {
		require.NoError(t, y.ch.QueueBind(b[0], b[1], b[2], false, nil))
	}
	for _, route := range [][2]string{
		{"amq.topic", "order"}, {"amq.topic", "order.placed"}, {"amq.topic", "order.paid"}, {"amq.direct", "order"}, // one queue
		{"amq.topic", "order.paid.late"}, {"amq.fanout", ""}, {"amq.topic", "unbound"}, {"deleted", "order"},
	} {
		y.publish(errorQueue, amqp091.Publishing{Headers: spring(route[0], route[1])})
	}
	counts, err := y.open(deadletter.Config{}).Foreign(errorQueue).Destinations(t.Context(), everything, deadletter.ReplayOptions{})
	require.NoError(t, err)
	assert.Equal(t, []deadletter.DestinationCount{{Count: 8}}, counts)

	source := y.managed().Foreign(errorQueue)
	counts, err = source.Destinations(t.Context(), everything, deadletter.ReplayOptions{})
	require.NoError(t, err)
	assert.Equal(t, []deadletter.DestinationCount{{Count: 4}, {RoutingKey: y.queue, Count: 4}}, counts)
	_, err = source.Replay(t.Context(), everything, deadletter.ReplayOptions{})
	assert.ErrorIs(t, err, deadletter.ErrNoDestination)
	y.awaitDepth(y.queue, 4)
	y.awaitDepth(errorQueue, 4)
	assert.Zero(t, testenv.Depth(t, y.url, other))
}
