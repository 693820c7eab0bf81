package tracing_test

import (
	"context"
	"log"
	"os"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/metrics"
	"github.com/millpond-go/millpond/tracing"
)

func Example() {
	url, router := os.Getenv("AMQP_URL"), message.NewDefaultRouter(watermill.NopLogger{})
	ctx := context.Background() // holds the producer's span, such as an HTTP request's

	tracer := tracing.New(tracing.Config{}) // the global provider, W3C headers
	pond, err := millpond.New(millpond.Config{
		AMQP:      amqp.NewDurableQueueConfig(url),
		OnOutcome: tracer.OnOutcome,
	})
	if err != nil {
		log.Fatal(err)
	}
	defer pond.Close()
	router.AddMiddleware(pond.Middleware, tracer.Middleware) // in this order

	publisher := tracer.Publisher(pond.Publisher())
	err = publisher.Publish("orders", message.NewMessageWithContext(ctx, watermill.NewUUID(), []byte("{}")))
	if err != nil {
		log.Print(err)
	}
}

// One hook serves both metrics and traces.
func ExampleTracer_OnOutcome() {
	outcomes, tracer := metrics.New(metrics.Config{}), tracing.New(tracing.Config{})
	config := millpond.Config{AMQP: amqp.NewDurableQueueConfig(os.Getenv("AMQP_URL"))}

	config.OnOutcome = func(outcome millpond.Outcome) {
		outcomes.OnOutcome(outcome)
		tracer.OnOutcome(outcome)
	}

	pond, err := millpond.New(config)
	if err != nil {
		log.Fatal(err)
	}
	defer pond.Close()
}
