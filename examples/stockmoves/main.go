// Stockmoves writes stock moves to the Postgres at POSTGRES_URL in batches, each exactly once.
//
// A batch is one statement in one transaction. A move that cannot be read is parked at once.
// One that the table refuses is found by splitting its batch, and its neighbours are written.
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
	"github.com/millpond-go/millpond/middleware/batch"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/retry"
)

func main() { example.Main(run) }

func run(ctx context.Context, url string) error {
	pool, err := pgxpool.New(ctx, os.Getenv("POSTGRES_URL"))
	if err != nil {
		return err
	}
	defer pool.Close()
	inbox, err := pgstore.NewInbox(pool, pgstore.Config{})
	if err != nil {
		return err
	}
	_, err = pool.Exec(ctx, "CREATE TABLE IF NOT EXISTS stock_moves (sku text, quantity int CHECK (quantity <> 0))")
	if err = errors.Join(err, inbox.CreateTable(ctx)); err != nil {
		return err
	}
	pond, err := millpond.New(millpond.Config{AMQP: amqp.NewDurableQueueConfig(url), Default: millpond.Policy{
		Retry: retry.Config{Backoff: retry.Steps(example.Scale(time.Minute))},
		Dedup: dedup.Config{Inbox: inbox},
	}})
	if err != nil {
		return err
	}
	defer pond.Close()
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	if err != nil {
		return err
	}
	if err := errors.Join(sub.SubscribeInitialize("moves"), pond.Publisher().Publish("moves", sampleMoves()...)); err != nil {
		return err
	}

	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("stock", "moves", sub, batch.Handler(batch.Config{Size: 100, Wait: 50 * time.Millisecond}, writeMoves))
	return router.Run(ctx)
}

type move struct {
	SKU      string `json:"sku"`
	Quantity int    `json:"quantity"`
}

func writeMoves(ctx context.Context, messages []*message.Message) error {
	moves := make([]move, len(messages))
	var unreadable error
	for i, msg := range messages {
		unreadable = errors.Join(unreadable, batch.Fail(msg, retry.Permanent(json.Unmarshal(msg.Payload, &moves[i]))))
	}
	if unreadable != nil {
		return unreadable // the inbox rolls back, and calls again without those
	}
	_, err := pgstore.Tx(ctx).Exec(ctx, "INSERT INTO stock_moves SELECT * FROM json_populate_recordset(NULL::stock_moves, $1)", moves)
	if err == nil {
		slog.Info("writing", "item", fmt.Sprint(len(moves), " moves"))
	}
	return err
}

// sampleMoves has 250 good moves, two bad ones and a resend.
func sampleMoves() (messages []*message.Message) {
	for i := range 252 {
		payload := fmt.Sprintf(`{"sku": "sku-%d", "quantity": %d}`, i, i-130)
		if i == 20 {
			payload = "not JSON"
		}
		messages = append(messages, message.NewMessage(watermill.NewUUID(), []byte(payload)))
	}
	return append(messages, messages[0].Copy())
}
