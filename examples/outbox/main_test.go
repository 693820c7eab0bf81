package main

import (
	"context"
	"testing"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/jackc/pgx/v5"
	"github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/testenv"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func TestEachOrderIsBilledAndAnnouncedOnce(t *testing.T) {
	amqpURL, postgresURL := testenv.AMQPURL(t), testenv.PostgresURL(t)
	channel := testenv.Channel(t, amqpURL)
	for _, queue := range []string{"orders", "invoices"} {
		_, err := channel.QueueDeclare(queue, true, false, false, false, nil)
		require.NoError(t, err)
	}
	// Postgres refuses a NUL in text, so that order fails after its event was written.
	for _, order := range []string{"tea", "tea", "bad\x00", "milk"} {
		require.NoError(t, channel.Publish("", "orders", false, false, amqp091.Publishing{
			Headers: amqp091.Table{amqp.DefaultMessageUUIDHeaderKey: "id", "correlation_id": "basket"},
			Body:    []byte(order),
		}))
	}

	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error, 1)
	go func() { stopped <- run(ctx, amqpURL, postgresURL) }()
	defer func() {
		stop()
		require.NoError(t, <-stopped)
	}()

	// Orders are handled in turn, so any other event would come before the last of these.
	for _, want := range []string{"tea", "milk"} {
		invoice := testenv.Take(t, amqpURL, "invoices")
		require.Equal(t, want, string(invoice.Body))
		require.Contains(t, invoice.Headers, delivery.CauseKey)
	}
	conn, err := pgx.Connect(ctx, postgresURL)
	require.NoError(t, err)
	defer conn.Close(ctx)
	var billed []string
	require.NoError(t, conn.QueryRow(ctx, "SELECT array_agg(body ORDER BY id) FROM invoices").Scan(&billed))
	require.Equal(t, []string{"tea", "milk"}, billed)
}
