// Outbox bills each order exactly once, and announces the invoice only if the bill commits.
//
// The handler writes the invoice and its event in the inbox's transaction. Watermill's
// forwarder then carries the event from the outbox table to RabbitMQ, at least once. An event
// that no queue takes is parked in millpond.dlq, so that it does not hold up the rest.
//
// Run it with AMQP_URL and POSTGRES_URL set. It reads the queue "orders" and writes to "invoices".
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/delivery"
)

const outboxTopic = "outbox"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, os.Getenv("AMQP_URL"), os.Getenv("POSTGRES_URL")); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, amqpURL, postgresURL string) error {
	logger := watermill.NewSlogLogger(nil)
	pool, err := pgxpool.New(ctx, postgresURL)
	if err != nil {
		return err
	}
	defer pool.Close()

	inbox, err := pgstore.NewInbox(pool, pgstore.Config{})
	if err != nil {
		return err
	}
	outbox, err := sql.NewSubscriber(sql.BeginnerFromPgx(pool), sql.SubscriberConfig{
		SchemaAdapter:  sql.PostgreSQLQueueSchema{},
		OffsetsAdapter: sql.PostgreSQLQueueOffsetsAdapter{DeleteOnAck: true},
	}, logger)
	if err != nil {
		return err
	}
	_, err = pool.Exec(ctx, `CREATE TABLE IF NOT EXISTS invoices (id serial PRIMARY KEY, body text NOT NULL)`)
	if err := errors.Join(err, inbox.CreateTable(ctx), outbox.SubscribeInitialize(outboxTopic)); err != nil {
		return err
	}

	pond, err := millpond.New(millpond.Config{
		AMQP:     amqp.NewDurableQueueConfig(amqpURL),
		Handlers: map[string]millpond.Policy{"billing": {Dedup: dedup.Config{Inbox: inbox}}},
	})
	if err != nil {
		return err
	}
	defer pond.Close()
	orders, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	if err != nil {
		return err
	}

	router, err := message.NewRouter(message.RouterConfig{}, logger)
	if err != nil {
		return err
	}
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("billing", "orders", orders, func(order *message.Message) error { return bill(pond, order) })
	publisher, err := pond.NewPublisher(millpond.PublisherConfig{ParkUndeliverable: true})
	if err != nil {
		return err
	}
	_, err = forwarder.NewForwarder(outbox, publisher, logger, forwarder.Config{ForwarderTopic: outboxTopic, Router: router})
	if err != nil {
		return err
	}
	return router.Run(ctx)
}

// newOutbox returns a publisher whose events commit with tx.
func newOutbox(pond *millpond.Pond, tx pgx.Tx) (message.Publisher, error) {
	table, err := sql.NewPublisher(sql.TxFromPgx(tx), sql.PublisherConfig{SchemaAdapter: sql.PostgreSQLQueueSchema{}}, nil)
	if err != nil {
		return nil, err
	}
	// The table keeps no context, and would lose a delay that was set with delay.WithContext.
	outbox := pond.KeepDelays(forwarder.NewPublisher(table, forwarder.PublisherConfig{ForwarderTopic: outboxTopic}))
	// The default dedup key needs no stamp: it goes by the invoice's UUID, which a resend keeps.
	// The stamp is for a consumer with dedup.ByContent, which would take two equal invoices for one.
	return delivery.StampCauses(outbox), nil
}

func bill(pond *millpond.Pond, order *message.Message) error {
	ctx := order.Context()
	tx := pgstore.Tx(ctx)
	outbox, err := newOutbox(pond, tx)
	if err != nil {
		return err
	}

	invoice := message.NewMessageWithContext(ctx, watermill.NewUUID(), order.Payload)
	middleware.SetCorrelationID(middleware.MessageCorrelationID(order), invoice)
	if err := outbox.Publish("invoices", invoice); err != nil {
		return err
	}

	// If this fails, the event above is rolled back with it.
	_, err = tx.Exec(ctx, `INSERT INTO invoices (body) VALUES ($1)`, string(order.Payload))
	return err
}
