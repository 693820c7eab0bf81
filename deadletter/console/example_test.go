package console_test

import (
	"context"
	"log"
	"net/http"
	"os"
	"os/signal"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
)

func Example() {
	mux := http.NewServeMux()
	requireAdmin := func(next http.Handler) http.Handler { return next } // your own authentication

	client, err := deadletter.Open(deadletter.Config{
		URL:           os.Getenv("AMQP_URL"),
		ManagementURL: os.Getenv("RABBITMQ_MANAGEMENT_URL"), // optional
	})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	ui, err := console.New(client, console.Config{
		Queues: []string{"orders", "emails"},
		Hosts:  []string{"ops.example.com"},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer ui.Close()
	mux.Handle("/admin/millpond/", requireAdmin(ui))
}

func ExampleServe() {
	client, err := deadletter.Open(deadletter.Config{URL: os.Getenv("AMQP_URL")})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	ui, err := console.New(client, console.Config{Queues: []string{"orders"}, ReadOnly: true})
	if err != nil {
		log.Fatal(err)
	}
	defer ui.Close()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := console.Serve(ctx, ui, console.ServeConfig{OnListen: func(url string) { log.Print(url) }}); err != nil {
		log.Print(err)
	}
}
