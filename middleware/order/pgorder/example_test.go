package pgorder_test

import (
	"context"
	"log"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/pgorder"
)

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://localhost/app")
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	store, err := pgorder.New(pool, pgorder.Config{})
	if err != nil {
		log.Fatal(err)
	}
	if err := store.CreateTable(ctx); err != nil {
		log.Fatal(err)
	}
	policy := millpond.Policy{
		Order: order.Config{Key: order.ByHeader("account_id"), Store: store},
	}

	pond, err := millpond.New(millpond.Config{AMQP: amqp.NewDurableQueueConfig("amqp://localhost"), Default: policy})
	if err != nil {
		log.Fatal(err)
	}
	defer pond.Close()
}
