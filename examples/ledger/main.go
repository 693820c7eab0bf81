// Ledger books each account's entries in their order, and each exactly once.
//
// The first deposit of one account fails twice. Its withdrawal and its closing wait for it, where
// they would otherwise be refused, and the other account goes on. The tables are in the database
// at POSTGRES_URL. Try -speed 20, and meanwhile "millpond order list ledger".
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/examples/internal/example"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/pgorder"
	"github.com/millpond-go/millpond/middleware/retry"
)

const createAccounts = `CREATE TABLE IF NOT EXISTS accounts (id text PRIMARY KEY, cents bigint NOT NULL, open boolean NOT NULL)`

// Each takes the account and the amount, and changes no row if the account's state forbids the entry.
var statements = map[string]string{
	"open":     `INSERT INTO accounts VALUES ($1, $2, true) ON CONFLICT (id) DO UPDATE SET cents = $2, open = true WHERE NOT accounts.open`,
	"deposit":  `UPDATE accounts SET cents = cents + $2 WHERE id = $1 AND open`,
	"withdraw": `UPDATE accounts SET cents = cents - $2 WHERE id = $1 AND open AND cents >= $2`,
	"close":    `UPDATE accounts SET cents = 0, open = false WHERE id = $1 AND open AND cents = $2`,
}

type entry struct {
	Kind  string `json:"kind"`
	Cents int64  `json:"cents"`
}

func main() { example.Main(run) }

func run(ctx context.Context, amqpURL string) error {
	pool, err := pgxpool.New(ctx, os.Getenv("POSTGRES_URL"))
	if err != nil {
		return fmt.Errorf("POSTGRES_URL: %w", err)
	}
	defer pool.Close()
	// The store renews a lease, which must not wait for a connection that the handlers hold.
	orderPool, err := pgxpool.NewWithConfig(ctx, pool.Config())
	if err != nil {
		return err
	}
	defer orderPool.Close()
	store, err := pgorder.New(orderPool, pgorder.Config{})
	if err != nil {
		return err
	}
	inbox, err := pgstore.NewInbox(pool, pgstore.Config{})
	if err != nil {
		return err
	}
	_, err = pool.Exec(ctx, createAccounts)
	if err := errors.Join(err, store.CreateTable(ctx), inbox.CreateTable(ctx)); err != nil {
		return err
	}

	pond, err := millpond.New(millpond.Config{
		AMQP: amqp.NewDurableQueueConfig(amqpURL),
		Default: millpond.Policy{
			Order: order.Config{Key: order.ByHeader("account_id"), Store: store},
			Dedup: dedup.Config{Inbox: inbox},
			Retry: retry.Config{Backoff: retry.Steps(example.Scale(time.Minute), example.Scale(5*time.Minute))},
		},
	})
	if err != nil {
		return err
	}
	defer pond.Close()

	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 8})
	if err != nil {
		return err
	}
	if err := sub.SubscribeInitialize("ledger"); err != nil {
		return err
	}
	if err := pond.Publisher().Publish("ledger", entries("acct-1", "acct-2")...); err != nil {
		return err
	}
	router := message.NewDefaultRouter(watermill.NewSlogLogger(nil))
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("bookkeeper", "ledger", sub, book)
	return router.Run(ctx)
}

func book(msg *message.Message) error {
	var e entry
	if err := json.Unmarshal(msg.Payload, &e); err != nil || statements[e.Kind] == "" {
		return retry.Permanent(fmt.Errorf("%.100q is no entry", msg.Payload))
	}
	ctx, account := msg.Context(), msg.Metadata.Get("account_id")
	if account == "acct-1" && e.Kind == "deposit" && retry.Count(ctx) < 2 {
		return errors.New("the clearing house is down")
	}
	result, err := pgstore.Tx(ctx).Exec(ctx, statements[e.Kind], account, e.Cents)
	if err != nil {
		return err
	}
	if result.RowsAffected() == 0 {
		return retry.Permanent(fmt.Errorf("account %s does not allow this entry: %s %d", account, e.Kind, e.Cents))
	}
	slog.Info("booked", "item", account+" "+string(msg.Payload))
	return nil
}

// entries returns the whole life of each account.
func entries(accounts ...string) (messages []*message.Message) {
	for _, account := range accounts {
		for _, e := range []entry{{"open", 0}, {"deposit", 500}, {"withdraw", 200}, {"close", 300}} {
			payload, _ := json.Marshal(e) // it has nothing that can fail
			msg := message.NewMessage(watermill.NewUUID(), payload)
			msg.Metadata.Set("account_id", account)
			messages = append(messages, msg)
		}
	}
	return messages
}
