package pgstore

import (
	"context"
	"encoding/json"
	"strings"
	"time"
)

// A cancellation is a row with only a key and an expiry, in a store's table or an inbox's.
// The arguments are text, which every database/sql driver takes.
const (
	cancelKey = `INSERT INTO {table} AS held (key, expires_at) VALUES ($1, $2::text::timestamptz)
ON CONFLICT (key) DO UPDATE SET expires_at = greatest(held.expires_at, excluded.expires_at)`
	cancelledKeys = `SELECT coalesce(json_object_agg(key, expires_at), '{}')::text FROM {table}
WHERE key = ANY (string_to_array($1, ' ')) AND expires_at > now()`
)

func (t *table) cancel(ctx context.Context, key string, until time.Time) error {
	_, err := t.db.execReadCommitted(ctx, t.Expand(cancelKey), key, until.UTC().Format(time.RFC3339Nano))
	return t.Explain(err)
}

func (t *table) cancelled(ctx context.Context, keys []string) (cancelled map[string]time.Time, err error) {
	var text string
	if err := t.db.queryRow(ctx, t.Expand(cancelledKeys), strings.Join(keys, " ")).Scan(&text); err != nil {
		return nil, t.Explain(err)
	}
	err = json.Unmarshal([]byte(text), &cancelled)
	return cancelled, err
}

// Cancel implements [dedup.CancelStore].
func (s *Store) Cancel(ctx context.Context, key string, until time.Time) error {
	return s.table.cancel(ctx, key, until)
}

// Cancelled implements [dedup.CancelStore].
func (s *Store) Cancelled(ctx context.Context, keys []string) (map[string]time.Time, error) {
	return s.table.cancelled(ctx, keys)
}

// Cancel implements [dedup.CancelStore]. It is no part of a handler's transaction.
func (in *Inbox) Cancel(ctx context.Context, key string, until time.Time) error {
	return in.table.cancel(ctx, key, until)
}

// Cancelled implements [dedup.CancelStore].
func (in *Inbox) Cancelled(ctx context.Context, keys []string) (map[string]time.Time, error) {
	return in.table.cancelled(ctx, keys)
}
