package pgtable_test

import (
	"context"
	"log"
	"os"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/middleware/poison"
)

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("POSTGRES_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	table, err := pgtable.New(pool, pgtable.Config{})
	if err != nil {
		log.Fatal(err)
	}
	if err := table.CreateTable(ctx); err != nil {
		log.Fatal(err)
	}
	pond, err := millpond.New(millpond.Config{
		AMQP:    amqp.NewDurableQueueConfig(os.Getenv("AMQP_URL")),
		Default: millpond.Policy{Poison: poison.Config{Action: poison.ParkIn(table)}},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer pond.Close()
}
