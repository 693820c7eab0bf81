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
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.37.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/millpond-go/millpond/middleware/retry"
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

// start begins a span that is named and described as the messaging conventions ask.
func (t *Tracer) start(parent context.Context, operation, destination string, msg *message.Message, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	return t.tracer.Start(parent, operation+" "+destination, append(options, trace.WithAttributes(
		semconv.MessagingSystemRabbitMQ,
		semconv.MessagingOperationName(operation),
		semconv.MessagingDestinationName(destination),
		semconv.MessagingMessageID(exportable(msg.UUID)),
	))...)
}

func fail(span trace.Span, err error) {
	span.SetStatus(codes.Error, exportable(err.Error()))
	span.SetAttributes(semconv.ErrorType(underlying(err)))
}

// wrappers are the packages whose errors only add text or a retry's instructions to another.
var wrappers = []string{"fmt", reflect.TypeFor[retry.Config]().PkgPath()}

// underlying returns the error whose type says what went wrong, so that a failure has one
// type in the span of its call and in that of its parking.
func underlying(err error) error {
	for {
		of := reflect.TypeOf(err)
		if of.Kind() == reflect.Pointer {
			of = of.Elem()
		}
		inner := errors.Unwrap(err)
		if inner == nil || !slices.Contains(wrappers, of.PkgPath()) {
			return err
		}
		err = inner
	}
}

// exportable bounds text from a message. Invalid UTF-8 would fail a whole OTLP batch.
func exportable(text string) string {
	return strings.ToValidUTF8(fmt.Sprintf("%.2000s", text), "\uFFFD")
}
