// Package tracing puts a message's attempts, retries, parking and replay in its
// producer's OpenTelemetry trace.
//
// The trace context travels in the message's metadata, which every retry, dead letter and
// replay keeps. Each of a [Tracer]'s three parts works without the others:
// [Tracer.Publisher] writes the context, [Tracer.Middleware] gives each attempt a span, and
// [Tracer.OnOutcome] adds what became of the message.
package tracing

import (
	"context"
	"fmt"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.37.0"
	"go.opentelemetry.io/otel/trace"
)

const (
	handlerKey  = attribute.Key("millpond.handler")
	retryKey    = attribute.Key("millpond.retry")
	replayedKey = attribute.Key("millpond.replayed")
	outcomeKey  = attribute.Key("millpond.outcome")
	delayKey    = attribute.Key("millpond.delay_ms")
)

// Config sets up a [Tracer]. Its zero value works.
type Config struct {
	// Provider makes the spans. Nil means the global one.
	Provider trace.TracerProvider
	// Propagator reads and writes the metadata. Nil means W3C trace context and baggage,
	// and not the global propagator, which does nothing until it is set.
	Propagator propagation.TextMapPropagator
}

// Tracer traces messages. It is safe for concurrent use.
type Tracer struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
}

// New returns a tracer.
func New(config Config) *Tracer {
	if config.Provider == nil {
		config.Provider = otel.GetTracerProvider()
	}
	if config.Propagator == nil {
		config.Propagator = propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{})
	}
	return &Tracer{config.Provider.Tracer("github.com/millpond-go/millpond/tracing"), config.Propagator}
}

func (t *Tracer) extract(msg *message.Message) context.Context {
	return t.propagator.Extract(msg.Context(), propagation.MapCarrier(msg.Metadata))
}

func (t *Tracer) inject(ctx context.Context, msg *message.Message) {
	if msg.Metadata == nil {
		msg.Metadata = message.Metadata{}
	}
	t.propagator.Inject(ctx, propagation.MapCarrier(msg.Metadata))
}

func hasSpan(msg *message.Message) bool {
	return trace.SpanContextFromContext(msg.Context()).IsValid()
}

func describe(destination string, msg *message.Message, more ...attribute.KeyValue) trace.SpanStartOption {
	return trace.WithAttributes(append(more,
		semconv.MessagingSystemRabbitMQ,
		semconv.MessagingDestinationName(destination),
		semconv.MessagingMessageID(exportable(msg.UUID)),
	)...)
}

func fail(span trace.Span, err error) {
	span.SetStatus(codes.Error, exportable(err.Error()))
}

// exportable bounds text from a message. Invalid UTF-8 would fail a whole OTLP batch.
func exportable(text string) string {
	return strings.ToValidUTF8(fmt.Sprintf("%.2000s", text), "\uFFFD")
}
