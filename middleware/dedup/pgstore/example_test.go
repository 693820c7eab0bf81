package pgstore_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
)

func ExampleNewInbox() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, "postgres://localhost/shop")
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	inbox, err := pgstore.NewInbox(pool, pgstore.Config{})
	if err != nil {
		log.Fatal(err)
	}
	if err := inbox.CreateTable(ctx); err != nil {
		log.Fatal(err)
	}
	config := dedup.Config{Inbox: inbox}

	handle := func(msg *message.Message) ([]*message.Message, error) {
		ctx := msg.Context()
		_, err := pgstore.Tx(ctx).Exec(ctx, "INSERT INTO orders (body) VALUES ($1)", msg.Payload)
		return nil, err
	}

	// In a pond, config is a policy's Dedup.
	deduplicate, err := dedup.New(config)
	if err != nil {
		log.Fatal(err)
	}
	if _, err := deduplicate(handle)(message.NewMessage("order-1", []byte("{}"))); err != nil {
		log.Fatal(err)
	}
}

func ExampleStore_SQL() {
	pool, err := pgxpool.New(context.Background(), "postgres://localhost/shop") // connects on first use
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	store, err := pgstore.New(pool, pgstore.Config{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(store.SQL())
	// Output:
	// CREATE TABLE IF NOT EXISTS "millpond_dedup" (
	//     key        text COLLATE "C" PRIMARY KEY,
	//     owner      text,
	//     expires_at timestamptz NOT NULL
	// );
	// CREATE INDEX IF NOT EXISTS "millpond_dedup_expiry" ON "millpond_dedup" (expires_at);
}
