package pgstore

import (
	"context"
	"encoding/json"
	"time"
)

// A batch takes no advisory locks, since thousands would fill the server's lock table. It waits
// for a key that another transaction holds, and takes its keys in order so that none can deadlock.
const (
	// inboxClaimAll returns, as JSON, the keys that it took.
	inboxClaimAll = `WITH taken AS (
	INSERT INTO {table} AS held (key, expires_at)
	SELECT key, ` + until + ` FROM json_array_elements_text($1::text::json) AS key ORDER BY key COLLATE "C"
	ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at WHERE held.expires_at <= now() AND held.outputs IS NULL
	RETURNING key
)
SELECT coalesce(json_agg(key), '[]')::text FROM taken`
	inboxRecordAll = `INSERT INTO {table} (key, expires_at)
SELECT key, clock_timestamp() + $2::bigint * interval '1 microsecond' FROM json_array_elements_text($1::text::json) AS key
ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at`
)

// OnceAll implements [dedup.BatchInbox].
func (in *Inbox) OnceAll(ctx context.Context, keys []string, window time.Duration, handle func(context.Context, []bool) error) error {
	asked, err := json.Marshal(append([]string{}, keys...))
	if err != nil {
		return err
	}
	var takenText string
	claim := &statement{in.claimAll, []any{string(asked), (window + marginOf(window)).Microseconds()}}
	t, err := in.begin(ctx, claim, &takenText)
	if err != nil {
		return err
	}
	defer t.end(ctx)
	var taken []string
	if err := json.Unmarshal([]byte(takenText), &taken); err != nil {
		return err
	}
	isTaken, committed := make(map[string]bool, len(taken)), make([]bool, len(keys))
	for _, key := range taken {
		isTaken[key], t.key = true, key
	}
	for i, key := range keys {
		committed[i] = !isTaken[key]
	}
	in.table.sweepIfDue()

	if err := t.run(ctx, func(ctx context.Context) error { return handle(ctx, committed) }); err != nil {
		return err
	}
	var record *statement
	if time.Since(t.began) >= marginOf(window) {
		record = &statement{in.recordAll, []any{takenText, window.Microseconds()}}
	}
	return t.commit(ctx, record)
}
