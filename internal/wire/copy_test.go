package wire_test

import (
	"maps"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func published() amqp091.Delivery {
	return amqp091.Delivery{
		Exchange: "events", RoutingKey: "order.placed", Body: []byte("\x00\xff"),
		ContentType: "a", ContentEncoding: "b", CorrelationId: "c", ReplyTo: "d", MessageId: "e", Type: "f", AppId: "g",
		DeliveryMode: amqp091.Persistent, Priority: 9, Timestamp: time.Unix(1700000000, 0), Expiration: "60000", UserId: "shop",
		Headers: amqp091.Table{"cents": int64(5), "CC": []any{"audit"}, delivery.CauseKey: "stamp.0"},
	}
}

// deadLettered is p as it arrives from a tier.
func deadLettered(p amqp091.Publishing) amqp091.Delivery {
	headers := amqp091.Table{"x-death": []any{}, "x-first-death-queue": "tier", "x-last-death-queue": "tier", "x-delivery-count": int64(1), "x-acquired-count": int64(1)}
	maps.Copy(headers, p.Headers)
	return amqp091.Delivery{
		RoutingKey: "orders", Headers: headers, Body: p.Body,
		ContentType: p.ContentType, ContentEncoding: p.ContentEncoding, CorrelationId: p.CorrelationId, ReplyTo: p.ReplyTo,
		MessageId: p.MessageId, Type: p.Type, AppId: p.AppId, DeliveryMode: p.DeliveryMode, Priority: p.Priority,
		Timestamp: p.Timestamp, Expiration: p.Expiration, UserId: p.UserId,
	}
}

func TestOriginalUndoesEachCopy(t *testing.T) {
	d := published()
	for _, record := range []delivery.Record{
		{Queue: "orders", Retries: 1, Due: time.Now()},
		{Queue: "orders", Retries: 2, Parked: time.Now(), Reason: "declined", Handler: "billing", Topic: "orders", Subscriber: "sub"},
	} {
		d = wire.Original(deadLettered(wire.Copy(d, record)), "orders")
		assert.Equal(t, published(), d)
	}
}

func TestACopyCarriesNothingThatTheBrokerActsOn(t *testing.T) {
	d := deadLettered(wire.Publishing(published()))
	d.Headers["BCC"] = []any{"secret"}
	before := maps.Clone(d.Headers)

	bare := wire.Bare(d)
	assert.Equal(t, amqp091.Table{"cents": int64(5), delivery.CauseKey: "stamp.0"}, bare.Headers)
	copied := wire.Copy(d, delivery.Record{Queue: "orders"})
	for name := range before {
		_, kept := bare.Headers[name]
		assert.Equal(t, kept, copied.Headers[name] != nil, name)
	}
	assert.Empty(t, bare.Expiration+bare.UserId+copied.Expiration+copied.UserId)
	assert.Equal(t, before, d.Headers, "the original is unchanged")
}

func TestAnotherQueuesCopyKeepsItsRouteAndItsPoisonKeys(t *testing.T) {
	parked := wire.Copy(published(), delivery.Record{Queue: "mail", Parked: time.Now(), Reason: "declined"})
	d := wire.Original(deadLettered(parked), "orders")
	assert.Equal(t, []any{"", "orders", "declined"}, []any{d.Exchange, d.RoutingKey, d.Headers[middleware.ReasonForPoisonedKey]})
}

func TestAWaitsExpirationIsNotTakenForTheMessages(t *testing.T) {
	for _, own := range []string{"", "60000"} {
		d := published()
		d.Expiration = own
		waiting := wire.Copy(d, delivery.Record{Queue: "orders"})
		waiting.Expiration = "250"
		assert.Equal(t, own, wire.Original(deadLettered(waiting), "orders").Expiration)
	}
}

func TestOnlyAQuorumQueueCountsRedeliveriesExactly(t *testing.T) {
	count := func(redelivered bool, header any) []any {
		n, exact := wire.Redeliveries(&amqp091.Delivery{Redelivered: redelivered, Headers: amqp091.Table{"x-delivery-count": header}})
		return []any{n, exact}
	}
	assert.Equal(t, []any{0, true}, count(false, int64(7)), "a header that the producer forwarded")
	assert.Equal(t, []any{7, true}, count(true, int64(7)))
	for _, header := range []any{nil, "7", int64(-1)} {
		assert.Equal(t, []any{1, false}, count(true, header))
	}
}
