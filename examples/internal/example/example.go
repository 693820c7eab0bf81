// Package example is what the example programs share. A real service needs none of it.
package example

import (
	"context"
	"flag"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"
)

var speed = flag.Uint("speed", 1, "divide every delay by this")

// Scale returns d as the -speed flag has it, and no less than 10ms.
func Scale(d time.Duration) time.Duration {
	return max(d/time.Duration(max(*speed, 1)), 10*time.Millisecond).Round(time.Millisecond)
}

// Main reads the flags, logs as JSON, and calls run with AMQP_URL and a context that Ctrl-C ends.
func Main(run func(ctx context.Context, amqpURL string) error) {
	flag.Parse()
	slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stdout, nil)))
	amqpURL := os.Getenv("AMQP_URL")
	if amqpURL == "" {
		slog.Error("set AMQP_URL, or start the example under `scripts/servers run --`")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, amqpURL)
	stop()
	if err != nil {
		slog.Error("stopped", "error", err)
		os.Exit(1)
	}
}
