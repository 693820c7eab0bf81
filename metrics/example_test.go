package metrics_test

import (
	"log"
	"net/http"
	"os"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/metrics"
)

func Example() {
	url := os.Getenv("AMQP_URL")

	outcomes := metrics.New(metrics.Config{})
	prometheus.MustRegister(outcomes)
	http.Handle("/metrics", promhttp.Handler())

	pond, err := millpond.New(millpond.Config{
		AMQP:      amqp.NewDurableQueueConfig(url),
		OnOutcome: outcomes.OnOutcome,
	})
	if err != nil {
		log.Fatal(err)
	}
	defer pond.Close()
	prometheus.MustRegister(metrics.NewHealth(pond.Health, metrics.Config{}))
}

func ExampleNewDepths() {
	client, err := deadletter.Open(deadletter.Config{
		URL:           os.Getenv("AMQP_URL"),
		ManagementURL: os.Getenv("RABBITMQ_MANAGEMENT_URL"), // optional
	})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	prometheus.MustRegister(metrics.NewDepths(client, metrics.DepthConfig{Queues: []string{"orders"}}))
}
