package pgstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/retry"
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

const (
	// The primary key is what keeps duplicates apart. The advisory lock only lets one
	// learn that at once, where it would wait on the row with a connection in its hands.
	inboxClaim = `WITH attempt AS (
	SELECT pg_try_advisory_xact_lock(hashtextextended($1::text, $3::text::regclass::oid::bigint)) AS locked
), taken AS (
	INSERT INTO {table} AS held (key, expires_at)
	SELECT $1::text, now() + $2::bigint * interval '1 microsecond' FROM attempt WHERE locked
	ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at WHERE held.expires_at <= now() AND held.outputs IS NULL
	RETURNING key
)
SELECT locked, EXISTS (SELECT FROM taken) FROM attempt`
	inboxUnsent = `SELECT outputs FROM {table} WHERE key = $1`
	// The window starts again here, or a long handler would use it up.
	inboxRecord = `UPDATE {table} SET outputs = nullif($3::bytea, ''),
	expires_at = clock_timestamp() + $2::bigint * interval '1 microsecond' WHERE key = $1`
	inboxClear = `UPDATE {table} SET outputs = NULL WHERE key = $1`
)

const (
	stepTimeout   = 5 * time.Second
	commitTimeout = 30 * time.Second // deferred constraints and synchronous replicas take their time
)

var (
	errNilOutput = errors.New("the handler returned a nil message")
	errTxEnded   = errors.New("the handler ended the inbox's transaction; leave Commit and Rollback to the inbox")
)

// Inbox is a [dedup.Inbox] in a table of the handler's own database. Handlers get their
// transaction from [Tx] or [SQLTx].
//
// Each running handler holds a connection. The inbox leaves one of the pool's free, so
// that a handler which also uses the pool cannot deadlock; for that, give a pool one inbox.
type Inbox struct {
	table *table
	slots *semaphore.Weighted

	claim, unsent, record, clear string
}

// NewInbox returns an inbox on a pgx pool, or what is wrong with config. It does not connect.
func NewInbox(pool *pgxpool.Pool, config Config) (*Inbox, error) {
	if pool == nil {
		return nil, errNoDatabase
	}
	return newInbox(fromPool(pool), int64(pool.Stat().MaxConns()), config)
}

// NewSQLInbox is [NewInbox] for database/sql. Call db.SetMaxOpenConns before it, if at all.
func NewSQLInbox(db *sql.DB, config Config) (*Inbox, error) {
	if db == nil {
		return nil, errNoDatabase
	}
	return newInbox(fromDB(db), int64(db.Stats().MaxOpenConnections), config)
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
		unsent: t.Expand(inboxUnsent),
		record: t.Expand(inboxRecord),
		clear:  t.Expand(inboxClear),
	}, nil
}

// CreateTable creates the table unless it exists. Many instances may call it at once.
func (in *Inbox) CreateTable(ctx context.Context) error { return in.table.create(ctx) }

// SQL returns the statements that [Inbox.CreateTable] runs.
func (in *Inbox) SQL() string { return in.table.Expand(inboxLayout.create) }

// Once implements [dedup.Inbox].
func (in *Inbox) Once(ctx context.Context, key string, window time.Duration, handle func(context.Context) ([]*message.Message, error)) ([]*message.Message, error) {
	opening, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if err := in.slots.Acquire(opening, 1); err != nil {
		return nil, in.unavailable(fmt.Errorf("no connection came free: %w", err))
	}
	defer in.slots.Release(1)
	tx, err := in.table.db.begin(opening)
	if err != nil {
		return nil, in.unavailable(err)
	}
	defer rollback(ctx, tx) //nolint:errcheck // either way the transaction is over

	if key != "" {
		var locked, taken bool
		if err := tx.queryRow(opening, in.claim, key, window.Microseconds(), in.table.Name).Scan(&locked, &taken); err != nil {
			return nil, in.unavailable(err)
		}
		if !locked {
			return nil, dedup.ErrInFlight
		}
		if !taken {
			var unsent []byte
			if err := tx.queryRow(opening, in.unsent, key).Scan(&unsent); err != nil {
				return nil, in.unavailable(err)
			}
			return decodeOutputs(ctx, unsent)
		}
		in.table.sweepIfDue()
	}

	outputs, err := handle(context.WithValue(ctx, txKey{}, tx))
	if err == nil {
		err = in.commit(ctx, tx, key, window, outputs)
	} else if undoErr := rollback(ctx, tx); undoErr == nil {
		return nil, err
	} else if isEnded(undoErr) {
		err = errors.Join(err, undoErr)
	}
	if err != nil {
		_ = rollback(ctx, tx) // frees the connection for blame
		return nil, in.blame(ctx, err)
	}
	return outputs, nil
}

func (in *Inbox) commit(ctx context.Context, tx transaction, key string, window time.Duration, outputs []*message.Message) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commitTimeout)
	defer cancel()
	if key != "" {
		encoded, err := encodeOutputs(outputs)
		if err != nil {
			return err
		}
		if _, err := tx.exec(ctx, in.record, key, window.Microseconds(), encoded); err != nil {
			return fmt.Errorf("cannot record the key in the handler's transaction: %w", err)
		}
	}
	if err := tx.commit(ctx); err != nil {
		return fmt.Errorf("cannot commit the handler's transaction: %w", err)
	}
	return nil
}

func rollback(ctx context.Context, tx transaction) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
	defer cancel()
	return tx.rollback(ctx)
}

// blame decides whose fault a broken transaction is. The error cannot tell: a handler that
// times out loses its connection too, and must run out of retries. So it asks the database.
func (in *Inbox) blame(ctx context.Context, err error) error {
	if isEnded(err) {
		// If it was a commit, a retry would pass for a duplicate and the outputs be lost unseen.
		return retry.Permanent(fmt.Errorf("%w: %w", errTxEnded, err))
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
	defer cancel()
	if _, pingErr := in.table.db.exec(ctx, "SELECT 1"); pingErr != nil {
		return in.unavailable(err)
	}
	return err
}

func isEnded(err error) bool { return errors.Is(err, pgx.ErrTxClosed) || errors.Is(err, sql.ErrTxDone) }

func (in *Inbox) unavailable(err error) error {
	return fmt.Errorf("%w: %w", dedup.ErrUnavailable, in.table.Explain(err))
}

// Published implements [dedup.Inbox].
func (in *Inbox) Published(ctx context.Context, key string) error {
	_, err := in.table.db.exec(ctx, in.clear, key)
	return in.table.Explain(err)
}
