package tracing

import (
	"github.com/ThreeDotsLabs/watermill/message"
	semconv "go.opentelemetry.io/otel/semconv/v1.37.0"
	"go.opentelemetry.io/otel/trace"
)

// Publisher returns pub with a "send" span for each message, a child of the span in the
// message's context. It writes the trace context into the message's metadata.
func (t *Tracer) Publisher(pub message.Publisher) message.Publisher { return publisher{pub, t} }

type publisher struct {
	message.Publisher
	t *Tracer
}

func (p publisher) Publish(topic string, messages ...*message.Message) error {
	spans := make([]trace.Span, len(messages))
	for i, msg := range messages {
		parent := msg.Context()
		if !hasSpan(msg) {
			parent = p.t.extract(msg) // a handler's output, or a message from an outbox
		}
		ctx, span := p.t.start(parent, "send", topic, msg,
			trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(semconv.MessagingOperationTypeSend))
		p.t.inject(ctx, msg)
		spans[i] = span
	}
	err := p.Publisher.Publish(topic, messages...)
	for _, span := range spans {
		if err != nil {
			fail(span, err)
		}
		span.End()
	}
	return err
}
