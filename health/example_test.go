package health_test

import (
	"context"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/health"
)

func Example() {
	url := os.Getenv("AMQP_URL")

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	pond, err := millpond.Connect(ctx, millpond.Config{AMQP: amqp.NewDurableQueueConfig(url)})
	if err != nil {
		log.Fatal(err)
	}
	defer pond.Close()
	http.Handle("/readyz", health.Readiness(pond.Health))
	http.Handle("/livez", health.Liveness(pond.Health))
}
