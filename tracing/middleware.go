package tracing

import (
	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.37.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/retry"
)

// Middleware gives each call of a handler a "process" span, a child of the producer's. The
// span is in the message's context, and is the parent of the messages that the handler returns.
//
// Add it after the pond's middleware, which hides the errors that it has dealt with.
func (t *Tracer) Middleware(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		source := message.SubscribeTopicFromCtx(msg.Context())
		attrs := []attribute.KeyValue{semconv.MessagingOperationTypeProcess, handlerKey.String(message.HandlerNameFromCtx(msg.Context()))}
		if d := scheduler.Of(msg); d != nil {
			source = d.Subscription.Queue
			attrs = append(attrs, retryKey.Int(d.Record.Retries), replayedKey.Bool(!d.Record.Replayed.IsZero()))
		}
		ctx, span := t.start(t.extract(msg), "process", source, msg, trace.WithSpanKind(trace.SpanKindConsumer), trace.WithAttributes(attrs...))
		returned := false
		defer func() {
			if !returned {
				span.SetStatus(codes.Error, "panic")
				span.SetAttributes(semconv.ErrorTypeKey.String("panic"))
			}
			span.End()
		}()

		msg.SetContext(ctx)
		outputs, err := next(msg)
		returned = true
		if err != nil && !retry.IsSnooze(err) {
			fail(span, err)
		}
		for _, output := range outputs {
			if hasSpan(output) {
				t.inject(output.Context(), output)
			} else {
				t.inject(ctx, output)
			}
		}
		return outputs, err
	}
}
