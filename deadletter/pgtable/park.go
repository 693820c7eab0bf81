package pgtable

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/rabbitmq"
)

// DO UPDATE, unlike DO NOTHING, waits for a replay that has the row locked. So a message that
// fails straight back is inserted afresh, not merged into a row that is about to be deleted.
const insertSQL = `INSERT INTO {table} (queue, id, uuid, handler, reason, cause, retries, first_failed, parked, envelope, body, once)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)
ON CONFLICT (once) DO UPDATE SET once = excluded.once`

// Park implements poison.Store. A message with the ID and the content of one that is parked
// here for the same queue makes no second row. One with no ID always makes a row, since it
// cannot be told from its twin.
func (t *Table) Park(ctx context.Context, d *delivery.Delivery, record delivery.Record) error {
	msg := d.Received()
	original, ok := rabbitmq.Received(msg.Context())
	if !ok { // from another Pub/Sub
		p, err := amqp.DefaultMarshaler{}.Marshal(msg)
		if err != nil {
			return t.sql.Explain(err)
		}
		original = archive.Delivery("", d.Subscription.Topic, p)
	}
	queue := d.Subscription.Queue
	var once pgtype.Text
	if once.Valid = msg.UUID != ""; once.Valid {
		fields := []string{queue, msg.UUID, original.Exchange, original.RoutingKey}
		if record.Ticket != "" { // a replay needs every place in its key's order
			fields = append(fields, record.Ticket)
		}
		once.String = archive.Fingerprint(wire.Publishing(original), fields...)
	}
	values, err := row(queue, archive.Delivery("", queue, wire.Copy(original, record)), once)
	if err == nil {
		_, err = t.pool.Exec(ctx, t.sql.Expand(insertSQL), values...)
	}
	return t.sql.Explain(err)
}

// Add implements deadletter.Store. It adds all the messages or none.
func (t *Table) Add(ctx context.Context, queue string, messages []amqp091.Delivery) error {
	var batch pgx.Batch
	query := t.sql.Expand(insertSQL)
	for _, d := range messages {
		values, err := row(queue, d, pgtype.Text{})
		if err != nil {
			return t.sql.Explain(err)
		}
		batch.Queue(query, values...)
	}
	return t.sql.Explain(t.pool.SendBatch(ctx, &batch).Close())
}

func row(queue string, d amqp091.Delivery, once pgtype.Text) ([]any, error) {
	envelope, err := archive.NewEnvelope(d)
	if err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(envelope)
	m := deadletter.Decode(d)
	if d.Body == nil {
		d.Body = []byte{} // not NULL
	}
	return []any{
		searchable(queue), m.ID, searchable(m.UUID), searchable(m.Handler), searchable(m.Reason), searchable(m.Cause()), m.Retries,
		pgtype.Timestamptz{Time: m.FirstFailed, Valid: !m.FirstFailed.IsZero()},
		pgtype.Timestamptz{Time: m.Parked, Valid: !m.Parked.IsZero()},
		string(encoded), d.Body, once,
	}, err
}

// searchable fits a text column. The envelope keeps the exact bytes.
func searchable(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(text, "\x00", "\uFFFD"), "\uFFFD")
}
