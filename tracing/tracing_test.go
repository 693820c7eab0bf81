package tracing_test

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
	"github.com/millpond-go/millpond/tracing"
)

func record() (*tracing.Tracer, trace.Tracer, *tracetest.SpanRecorder) {
	recorder := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	return tracing.New(tracing.Config{Provider: provider}), provider.Tracer("service"), recorder
}

// children returns the spans under parent, oldest first, and their names.
func children(recorder *tracetest.SpanRecorder, parent trace.SpanContext) (spans []sdktrace.ReadOnlySpan, names []string) {
	spans = slices.DeleteFunc(recorder.Ended(), func(span sdktrace.ReadOnlySpan) bool { return span.Parent().SpanID() != parent.SpanID() })
	slices.SortFunc(spans, func(a, b sdktrace.ReadOnlySpan) int { return a.StartTime().Compare(b.StartTime()) })
	for _, span := range spans {
		names = append(names, span.Name())
	}
	return spans, names
}

func TestRetriesParkingAndReplayAreInTheProducersTrace(t *testing.T) {
	t.Parallel()
	tracer, own, recorder := record()
	r := testpond.New(t, millpond.Config{OnOutcome: tracer.OnOutcome, Default: millpond.Policy{
		Retry: retry.Config{Backoff: retry.Steps(10 * time.Millisecond)},
		Dedup: dedup.Config{Store: dedup.NewMemoryStore(100)},
	}})
	r.Router.AddMiddleware(tracer.Middleware)
	pub, sub := tracer.Publisher(r.Publisher()), r.Subscriber(millpond.SubscriberConfig{})
	var fixed atomic.Bool
	r.Router.AddHandler("billing", "orders", sub, "invoices", pub, func(msg *message.Message) ([]*message.Message, error) {
		if !fixed.Load() {
			return nil, errors.New("card declined")
		}
		_, span := own.Start(msg.Context(), "charge")
		span.End()
		return []*message.Message{message.NewMessage("invoice", nil)}, nil
	})
	r.Router.AddConsumerHandler("mail", "invoices", sub, func(*message.Message) error { return nil })
	r.Run()

	ctx, checkout := own.Start(t.Context(), "checkout")
	require.NoError(t, pub.Publish("orders", message.NewMessageWithContext(ctx, "order", nil)))
	checkout.End()
	r.Await(delivery.Parked, 1)
	fixed.Store(true)
	replayAll(t, r, "orders")
	r.Await(delivery.Handled, 2)
	require.Eventually(t, func() bool { return len(recorder.Ended()) == 11 }, testpond.Patience, testpond.Tick)

	sent, names := children(recorder, checkout.SpanContext())
	require.Equal(t, []string{"send orders"}, names)
	story, names := children(recorder, sent[0].SpanContext())
	require.Equal(t, []string{"process orders", "retried orders", "process orders", "parked orders", "replayed orders", "process orders"}, names)
	assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: "card declined"}, story[0].Status())
	assert.Contains(t, story[1].Attributes(), attribute.Int64("millpond.delay_ms", 10))
	assert.Contains(t, story[2].Attributes(), attribute.Int("millpond.retry", 1))
	assert.Contains(t, story[3].Status().Description, "card declined")
	assert.Contains(t, story[5].Attributes(), attribute.Bool("millpond.replayed", true))
	assert.Equal(t, codes.Unset, story[5].Status().Code)

	work, names := children(recorder, story[5].SpanContext())
	require.Equal(t, []string{"charge", "send invoices"}, names)
	_, names = children(recorder, work[1].SpanContext())
	assert.Equal(t, []string{"process invoices"}, names)
	for _, span := range recorder.Ended() {
		assert.Equal(t, checkout.SpanContext().TraceID(), span.SpanContext().TraceID(), span.Name())
		if operation, _, ours := strings.Cut(span.Name(), " "); ours {
			assert.Contains(t, span.Attributes(), attribute.String("messaging.operation.name", operation))
		}
		if span.Status().Code == codes.Error {
			assert.Equal(t, "*errors.errorString", errorType(span), span.Name())
		} else {
			assert.Empty(t, errorType(span), span.Name())
		}
	}
}

func TestAParkedOutputIsAFailedSpanUnderItsSend(t *testing.T) {
	t.Parallel()
	tracer, _, recorder := record()
	r := testpond.New(t, millpond.Config{OnOutcome: tracer.OnOutcome})
	r.Router.AddMiddleware(tracer.Middleware)
	pub := tracer.Publisher(r.Publisher())
	r.Router.AddHandler("billing", "orders", r.Subscriber(millpond.SubscriberConfig{}), "invoices", pub, func(*message.Message) ([]*message.Message, error) {
		return []*message.Message{message.NewMessage("invoice", nil)}, nil
	})
	r.Run()
	r.Send("orders", "tea")
	r.Await(delivery.Handled, 1)

	process, names := children(recorder, trace.SpanContext{})
	require.Equal(t, []string{"process orders"}, names)
	assert.Equal(t, codes.Unset, process[0].Status().Code, "the handler succeeded")
	send, names := children(recorder, process[0].SpanContext())
	require.Equal(t, []string{"send invoices"}, names)
	parked, names := children(recorder, send[0].SpanContext())
	require.Equal(t, []string{"output_parked orders"}, names)
	assert.Equal(t, codes.Error, parked[0].Status().Code)
	assert.Regexp(t, `topic "invoices".*NO_ROUTE`, parked[0].Status().Description)
	assert.NotEmpty(t, errorType(parked[0]))
	assert.Contains(t, parked[0].Attributes(), attribute.String("messaging.message.id", "invoice"))
}

func TestABlockedMessageIsNoFailureAndALostOrderIs(t *testing.T) {
	t.Parallel()
	tracer, _, recorder := record()
	r := testpond.New(t, millpond.Config{OnOutcome: tracer.OnOutcome, Default: millpond.Policy{
		Retry: retry.Config{Backoff: retry.Steps(time.Hour)},
		Order: order.Config{Key: order.ByRoutingKey, Store: order.NewMemoryStore()},
	}})
	r.Queue = "orders"
	r.Handle(1, func(*message.Message) error { return errors.New("boom") })
	unknown := message.NewMessage("unknown", nil)
	unknown.Metadata = delivery.Record{Queue: "orders", OrderKey: "orders", Ticket: "FORGOTTEN.7"}.Headers()
	r.Send("orders", "first")
	r.Await(delivery.Retried, 1)
	publishing, err := amqp.DefaultMarshaler{}.Marshal(unknown)
	require.NoError(t, err)
	require.NoError(t, testenv.Channel(t, r.URL).Publish("", "orders", false, false, publishing))

	require.Eventually(t, func() bool { return len(recorder.Ended()) == 3 }, testpond.Patience, testpond.Tick)
	spans, names := children(recorder, trace.SpanContext{})
	require.ElementsMatch(t, []string{"retried orders", "blocked orders", "order_lost orders"}, names)
	assert.Equal(t, codes.Unset, spans[slices.Index(names, "blocked orders")].Status().Code)
	assert.Contains(t, spans[slices.Index(names, "order_lost orders")].Status().Description, `key "orders"`)
}

func errorType(span sdktrace.ReadOnlySpan) string {
	attributes := attribute.NewSet(span.Attributes()...)
	value, _ := attributes.Value("error.type")
	return value.AsString()
}

func TestAnAttemptsStatus(t *testing.T) {
	t.Parallel()
	tracer, _, recorder := record()
	call := func(handler func() error) {
		_, _ = tracer.Middleware(func(*message.Message) ([]*message.Message, error) { return nil, handler() })(message.NewMessage("", nil))
	}
	call(func() error { return retry.Snooze(time.Second) })
	call(func() error { return errors.New("bad byte \xff") })
	assert.Panics(t, func() { call(func() error { panic("boom") }) })
	call(func() error { return fmt.Errorf("charge: %w", retry.Permanent(&fs.PathError{Err: fs.ErrNotExist})) })

	spans := recorder.Ended()
	require.Len(t, spans, 4)
	for i, want := range []string{"", "*errors.errorString", "panic", "*fs.PathError"} {
		assert.Equal(t, want, errorType(spans[i]))
	}
	assert.Equal(t, codes.Unset, spans[0].Status().Code, "a snooze is no failure")
	assert.True(t, utf8.ValidString(spans[1].Status().Description))
	assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: "panic"}, spans[2].Status())
}

func TestAFailedPublishFailsItsSpan(t *testing.T) {
	t.Parallel()
	tracer, _, recorder := record()
	r := testpond.New(t, millpond.Config{})
	err := tracer.Publisher(r.Publisher()).Publish(r.Queue, message.NewMessage("lost", nil))
	require.ErrorIs(t, err, rabbitmq.ErrUnroutable)
	require.Len(t, recorder.Ended(), 1)
	assert.Equal(t, codes.Error, recorder.Ended()[0].Status().Code)
	assert.NotEmpty(t, errorType(recorder.Ended()[0]))
}

func replayAll(t *testing.T, r *testpond.Service, queue string) {
	t.Helper()
	client, err := deadletter.Open(deadletter.Config{URL: r.URL})
	require.NoError(t, err)
	defer client.Close()
	r.AwaitDepth(queue+".dlq", 1)
	_, err = client.Source(queue).Replay(t.Context(), deadletter.Filter{}, deadletter.ReplayOptions{})
	require.NoError(t, err)
}
