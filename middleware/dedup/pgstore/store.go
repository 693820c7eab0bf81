package pgstore

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/internal/sqltable"
	"github.com/millpond-go/millpond/middleware/dedup"
)

var storeLayout = layout{
	defaultName: "millpond_dedup",
	create: `CREATE TABLE IF NOT EXISTS {table} (
    key        text COLLATE "C" PRIMARY KEY,
    owner      text,
    expires_at timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS {index} ON {table} (expires_at);
`,
	expired: "expires_at <= now()",
}

// Each statement takes sorted keys, a time in microseconds and, but for a commit, an owner.
const (
	until = `now() + $2::bigint * interval '1 microsecond'`

	// storeClaim returns the keys that it could not take, and whether each is committed. Such
	// a row is written back as it was, since only then does RETURNING show its present owner.
	storeClaim = `WITH tried AS (
	INSERT INTO {table} AS held (key, owner, expires_at)
	SELECT key, $3::text, ` + until + ` FROM unnest($1::text[]) AS key
	ON CONFLICT (key) DO UPDATE SET
		owner = CASE WHEN ` + mayTake + ` THEN excluded.owner ELSE held.owner END,
		expires_at = CASE WHEN ` + mayTake + ` THEN excluded.expires_at ELSE held.expires_at END
	RETURNING key, owner
)
SELECT key, owner IS NULL FROM tried WHERE owner IS DISTINCT FROM $3::text`
	mayTake = `excluded.owner = held.owner OR held.expires_at <= now()`

	storeCommit = `INSERT INTO {table} (key, expires_at) SELECT key, ` + until + ` FROM unnest($1::text[]) AS key
ON CONFLICT (key) DO UPDATE SET owner = NULL, expires_at = excluded.expires_at`

	// storeExtend is a renewal, or with a lease in the past a release. It returns the keys that were
	// the owner's. Unlike an UPDATE with a join, it leaves the planner no choice in the order of its locks.
	storeExtend = `INSERT INTO {table} (key, owner, expires_at)
SELECT asked.key, $3::text, ` + until + ` FROM unnest($1::text[]) AS asked (key), LATERAL (
	SELECT FROM {table} WHERE key = asked.key AND owner = $3::text AND expires_at > now() FOR UPDATE) AS held
ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at
RETURNING key, true`
)

// Store is a [dedup.BatchStore] in a table. Each call is one round trip on one of the pool's
// connections, and runs at read committed whatever the pool's default is.
type Store struct {
	table *table
	pool  *pgxpool.Pool

	claim, commit, extend string
}

// New returns a store on pool, or what is wrong with config. It does not connect.
func New(pool *pgxpool.Pool, config Config) (*Store, error) {
	if pool == nil {
		return nil, errNoDatabase
	}
	t, err := newTable(pgxDatabase{pool}, storeLayout, config)
	if err != nil {
		return nil, err
	}
	return &Store{table: t, pool: pool, claim: t.Expand(storeClaim), commit: t.Expand(storeCommit), extend: t.Expand(storeExtend)}, nil
}

var errNoDatabase = errors.New("pgstore: the database is nil; give it an open pool")

// CreateTable creates the table unless it exists. Many instances may call it at once.
func (s *Store) CreateTable(ctx context.Context) error { return s.table.create(ctx) }

// SQL returns the statements that [Store.CreateTable] runs.
func (s *Store) SQL() string { return s.table.Expand(storeLayout.create) }

// ClaimAll implements [dedup.BatchStore].
func (s *Store) ClaimAll(ctx context.Context, keys []string, owner string, lease time.Duration) ([]dedup.State, error) {
	refused, err := s.run(ctx, s.claim, keys, lease.Microseconds(), owner)
	if err != nil {
		return nil, err
	}
	s.table.sweepIfDue()
	states := make([]dedup.State, len(keys))
	for i, key := range keys {
		switch committed, isRefused := refused[key]; {
		case committed:
			states[i] = dedup.Committed
		case isRefused:
			states[i] = dedup.InFlight
		default:
			states[i] = dedup.Claimed
		}
	}
	return states, nil
}

// CommitAll implements [dedup.BatchStore].
func (s *Store) CommitAll(ctx context.Context, keys []string, window time.Duration) error {
	_, err := s.run(ctx, s.commit, keys, window.Microseconds())
	return err
}

// ReleaseAll implements [dedup.BatchStore].
func (s *Store) ReleaseAll(ctx context.Context, keys []string, owner string) error {
	// Well in the past, so that it has expired even for a statement that began earlier.
	_, err := s.run(ctx, s.extend, keys, -time.Hour.Microseconds(), owner)
	return err
}

// run returns the rows of query, each a key and a flag.
func (s *Store) run(ctx context.Context, query string, keys []string, args ...any) (map[string]bool, error) {
	keys = slices.Clone(keys)
	slices.Sort(keys) // every instance locks its rows in this order, so none can deadlock
	flags := map[string]bool{}
	err := sqltable.ReadCommitted(ctx, s.pool, func(batch *pgx.Batch) {
		batch.Queue(query, append([]any{keys}, args...)...).Query(func(rows pgx.Rows) error {
			var key string
			var flag bool
			_, err := pgx.ForEachRow(rows, []any{&key, &flag}, func() error {
				flags[key] = flag
				return nil
			})
			return err
		})
	})
	return flags, s.table.Explain(err)
}

// Claim implements [dedup.Store].
func (s *Store) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedup.State, error) {
	states, err := s.ClaimAll(ctx, []string{key}, owner, lease)
	if err != nil {
		return "", err
	}
	return states[0], nil
}

// Renew implements [dedup.Store].
func (s *Store) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	renewed, err := s.run(ctx, s.extend, []string{key}, lease.Microseconds(), owner)
	return renewed[key], err
}

// Commit implements [dedup.Store].
func (s *Store) Commit(ctx context.Context, key string, window time.Duration) error {
	return s.CommitAll(ctx, []string{key}, window)
}

// Release implements [dedup.Store].
func (s *Store) Release(ctx context.Context, key, owner string) error {
	return s.ReleaseAll(ctx, []string{key}, owner)
}
