package pgstore

import (
	"context"
	"database/sql"
	"errors"
	"math"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/millpond-go/millpond/middleware/dedup"
)

var inboxLayout = layout{
	defaultName: "millpond_inbox",
	create: `CREATE TABLE IF NOT EXISTS {table} (
    key        text COLLATE "C" PRIMARY KEY,
    outputs    bytea,
    expires_at timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS {index} ON {table} (expires_at) WHERE outputs IS NULL;
`,
	expired: "expires_at <= now() AND outputs IS NULL",
}

// These are upserts, and only a duplicate searches the table. At serializable, a search
// makes the transactions of unrelated messages conflict.
const (
	// inboxClaim returns whether it took the key, and if not the unsent outputs, which are NULL
	// while another transaction holds the key or has only just committed it.
	//
	// The primary key is what keeps duplicates apart. The advisory lock only lets one
	// learn that at once, where it would wait on the row with a connection in its hands.
	inboxClaim = `WITH attempt AS (
	SELECT pg_try_advisory_xact_lock(hashtextextended($1::text, $3::text::regclass::oid::bigint)) AS locked
), taken AS (
	INSERT INTO {table} AS held (key, expires_at) SELECT $1::text, ` + until + ` FROM attempt WHERE locked
	ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at WHERE held.expires_at <= now() AND held.outputs IS NULL
	RETURNING key
)
SELECT EXISTS (SELECT FROM taken), CASE WHEN locked AND NOT EXISTS (SELECT FROM taken) THEN (
	SELECT coalesce(outputs, '') FROM {table} WHERE key = $1::text AND (expires_at > now() OR outputs IS NOT NULL)
) END FROM attempt`
	// The window starts again here, or a long handler would use it up.
	inboxRecord = `INSERT INTO {table} (key, outputs, expires_at)
VALUES ($1, nullif($3::bytea, ''), clock_timestamp() + $2::bigint * interval '1 microsecond')
ON CONFLICT (key) DO UPDATE SET outputs = excluded.outputs, expires_at = excluded.expires_at`
	inboxClear = `INSERT INTO {table} (key, expires_at) VALUES ($1, now()) ON CONFLICT (key) DO UPDATE SET outputs = NULL`
)

const (
	stepTimeout   = 5 * time.Second
	commitTimeout = 30 * time.Second // deferred constraints and synchronous replicas take their time
)

var errNilOutput = errors.New("the handler returned a nil message")

// Inbox is a [dedup.BatchInbox] in a table of the handler's own database. Handlers get their
// transaction from [Tx] or [SQLTx].
//
// Each running handler holds a connection. The inbox leaves one of the pool's free, so
// that a handler which also uses the pool cannot deadlock; for that, give a pool one inbox.
type Inbox struct {
	table *table
	slots *semaphore.Weighted
	drops dropCounts

	claim, claimAll, record, recordAll, clear string
}

// NewInbox returns an inbox on a pgx pool, or what is wrong with config. It does not connect.
func NewInbox(pool *pgxpool.Pool, config Config) (*Inbox, error) {
	if pool == nil {
		return nil, errNoDatabase
	}
	return newInbox(pgxDatabase{pool}, int64(pool.Stat().MaxConns()), config)
}

// NewSQLInbox is [NewInbox] for database/sql. Call db.SetMaxOpenConns before it, if at all.
func NewSQLInbox(db *sql.DB, config Config) (*Inbox, error) {
	if db == nil {
		return nil, errNoDatabase
	}
	return newInbox(sqlDatabase{db}, int64(db.Stats().MaxOpenConnections), config)
}

func newInbox(db database, connections int64, config Config) (*Inbox, error) {
	t, err := newTable(db, inboxLayout, config)
	if err != nil {
		return nil, err
	}
	if connections == 0 {
		connections = math.MaxInt64
	}
	return &Inbox{
		table:  t,
		slots:  semaphore.NewWeighted(max(1, connections-1)),
		claim:  t.Expand(inboxClaim),
		record: t.Expand(inboxRecord),
		clear:  t.Expand(inboxClear),

		claimAll:  t.Expand(inboxClaimAll),
		recordAll: t.Expand(inboxRecordAll),
	}, nil
}

// CreateTable creates the table unless it exists. Many instances may call it at once.
func (in *Inbox) CreateTable(ctx context.Context) error { return in.table.create(ctx) }

// SQL returns the statements that [Inbox.CreateTable] runs.
func (in *Inbox) SQL() string { return in.table.Expand(inboxLayout.create) }

// Once implements [dedup.Inbox].
func (in *Inbox) Once(ctx context.Context, key string, window time.Duration, handle func(context.Context) ([]*message.Message, error)) ([]*message.Message, error) {
	var claim *statement
	var taken bool
	var unsent *[]byte
	if key != "" {
		claim = &statement{in.claim, []any{key, (window + marginOf(window)).Microseconds(), in.table.Name}}
	}
	t, err := in.begin(ctx, claim, &taken, &unsent)
	if err != nil {
		return nil, err
	}
	defer t.end(ctx)

	switch t.key = key; {
	case unsent != nil:
		return decodeOutputs(ctx, *unsent)
	case taken:
		in.table.sweepIfDue()
	case key != "":
		return nil, dedup.ErrInFlight
	}

	var outputs []*message.Message
	if err := t.run(ctx, func(ctx context.Context) (err error) { outputs, err = handle(ctx); return err }); err != nil {
		return nil, err
	}
	var record *statement
	if key != "" && (len(outputs) > 0 || time.Since(t.began) >= marginOf(window)) {
		encoded, err := encodeOutputs(outputs)
		if err != nil {
			return nil, err
		}
		record = &statement{in.record, []any{key, window.Microseconds(), encoded}}
	}
	if err := t.commit(ctx, record); err != nil {
		return nil, err
	}
	return outputs, nil
}

// marginOf is what a claim adds to the window, so that a handler which ends within it needs no second statement.
func marginOf(window time.Duration) time.Duration { return min(window/100, time.Second) }

// Published implements [dedup.Inbox].
func (in *Inbox) Published(ctx context.Context, key string) error {
	for { // a conflict means that another's change to the row has succeeded, so this ends
		if err := in.table.db.exec(ctx, in.clear, key); !isConflict(err) {
			return in.table.Explain(err)
		}
	}
}
