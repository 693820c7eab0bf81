package tracing

import (
	"go.opentelemetry.io/otel/trace"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// OnOutcome is for millpond.Config.OnOutcome. Under the producer's span it adds one for
// every outcome but success, such as "retried orders" or "parked orders", and a
// "replayed orders" when a message is back from the dead letters. An "output_parked orders"
// is about a message that the handler of orders returned, and goes under that message's own "send".
// An "order_lost orders" is about a key and has no message, so it starts a trace of its own.
func (t *Tracer) OnOutcome(outcome delivery.Outcome) {
	msg := outcome.Message
	if outcome.Kind == delivery.OrderLost {
		msg = message.NewMessage("", nil)
	}
	if msg == nil || outcome.Kind == delivery.Handled && !outcome.Replayed {
		return
	}
	producer := t.extract(msg)
	about := trace.WithAttributes(handlerKey.String(outcome.Handler), retryKey.Int(outcome.Retry))
	if outcome.Replayed {
		at := trace.WithTimestamp(outcome.Started)
		_, span := t.start(producer, "replayed", outcome.Queue, msg, about, at)
		span.End(at)
	}
	if outcome.Kind == delivery.Handled {
		return
	}

	// The span covers the time that it took to store a copy.
	_, span := t.start(producer, string(outcome.Kind), outcome.Queue, msg, about,
		trace.WithAttributes(outcomeKey.String(string(outcome.Kind))), trace.WithTimestamp(outcome.Started.Add(outcome.Duration)))
	defer span.End()
	if outcome.Delay > 0 {
		span.SetAttributes(delayKey.Int64(outcome.Delay.Milliseconds()))
	}
	if outcome.Err != nil && outcome.Kind != delivery.Snoozed {
		fail(span, outcome.Err)
	}
}
