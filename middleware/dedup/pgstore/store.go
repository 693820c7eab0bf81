package pgstore

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/internal/batch"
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

// Each statement takes a batch, and returns the owner of every row that it has touched.
const (
	steps = `unnest($1::text[], $2::text[], $3::bigint[]) AS step (key, owner, micros)`
	until = `now() + step.micros * interval '1 microsecond'`

	// take is a claim, or with no owner a commit. A row that may not be taken is written
	// back as it was, since only then does RETURNING show its present owner.
	take = `INSERT INTO {table} AS held (key, owner, expires_at)
SELECT key, nullif(owner, ''), ` + until + ` FROM ` + steps + `
ON CONFLICT (key) DO UPDATE SET
	owner = CASE WHEN ` + mayTake + ` THEN excluded.owner ELSE held.owner END,
	expires_at = CASE WHEN ` + mayTake + ` THEN excluded.expires_at ELSE held.expires_at END
RETURNING key, coalesce(owner, '')`
	mayTake = `excluded.owner IS NULL OR excluded.owner = held.owner OR held.expires_at <= now()`

	// extend is a renewal, or with a lease in the past a release. Unlike an UPDATE with a
	// join, this form leaves the planner no choice in the order of its locks.
	extend = `INSERT INTO {table} (key, owner, expires_at)
SELECT step.key, step.owner, ` + until + ` FROM ` + steps + `, LATERAL (
	SELECT FROM {table} WHERE key = step.key AND owner = step.owner AND expires_at > now() FOR UPDATE) AS held
ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at
RETURNING key, owner`
)

// Store is a [dedup.Store] in a table. Calls that are made at the same time share one
// statement. It uses up to three of the pool's connections.
type Store struct {
	table        *table
	take, extend *batch.Batcher[*step]
}

type step struct {
	key, owner string
	ttl        time.Duration
	holder     string // the answer: the row's owner, or empty
}

// New returns a store on pool, or what is wrong with config. It does not connect.
func New(pool *pgxpool.Pool, config Config) (*Store, error) {
	if pool == nil {
		return nil, errNoDatabase
	}
	t, err := newTable(fromPool(pool), storeLayout, config)
	if err != nil {
		return nil, err
	}
	return &Store{table: t, take: batched(pool, t.Expand(take)), extend: batched(pool, t.Expand(extend))}, nil
}

var errNoDatabase = errors.New("pgstore: the database is nil; give it an open pool")

// CreateTable creates the table unless it exists. Many instances may call it at once.
func (s *Store) CreateTable(ctx context.Context) error { return s.table.create(ctx) }

// SQL returns the statements that [Store.CreateTable] runs.
func (s *Store) SQL() string { return s.table.Expand(storeLayout.create) }

// Claim implements [dedup.Store].
func (s *Store) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedup.State, error) {
	holder, err := s.do(ctx, s.take, &step{key: key, owner: owner, ttl: lease})
	if err != nil {
		return "", err
	}
	s.table.sweepIfDue()
	switch holder {
	case owner:
		return dedup.Claimed, nil
	case "":
		return dedup.Committed, nil
	}
	return dedup.InFlight, nil
}

// Renew implements [dedup.Store].
func (s *Store) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	holder, err := s.do(ctx, s.extend, &step{key: key, owner: owner, ttl: lease})
	return holder == owner, err
}

// Commit implements [dedup.Store].
func (s *Store) Commit(ctx context.Context, key string, window time.Duration) error {
	_, err := s.do(ctx, s.take, &step{key: key, ttl: window})
	return err
}

// Release implements [dedup.Store].
func (s *Store) Release(ctx context.Context, key, owner string) error {
	// Well in the past, so that it has expired even for a statement that began earlier.
	_, err := s.do(ctx, s.extend, &step{key: key, owner: owner, ttl: -time.Hour})
	return err
}

func (s *Store) do(ctx context.Context, statement *batch.Batcher[*step], step *step) (holder string, err error) {
	if err := statement.Do(ctx, step); err != nil {
		return "", s.table.Explain(err)
	}
	return step.holder, nil
}

func batched(pool *pgxpool.Pool, query string) *batch.Batcher[*step] {
	return batch.New(func(ctx context.Context, steps []*step) error {
		// Every instance locks its rows in this order, so none can deadlock.
		slices.SortFunc(steps, func(a, b *step) int { return strings.Compare(a.key, b.key) })
		for len(steps) > 0 {
			var err error
			if steps, err = send(ctx, pool, query, steps); err != nil {
				return err
			}
		}
		return nil
	})
}

// send runs the first step on each key and returns the rest, as a statement may write a row only once.
func send(ctx context.Context, pool *pgxpool.Pool, query string, steps []*step) (rest []*step, err error) {
	var keys, owners []string
	var micros []int64
	sent := make(map[string]*step, len(steps))
	for _, step := range steps {
		if sent[step.key] != nil {
			rest = append(rest, step)
			continue
		}
		sent[step.key] = step
		keys, owners, micros = append(keys, step.key), append(owners, step.owner), append(micros, step.ttl.Microseconds())
	}
	rows, err := pool.Query(ctx, query, keys, owners, micros)
	if err != nil {
		return nil, err
	}
	var key, holder string
	_, err = pgx.ForEachRow(rows, []any{&key, &holder}, func() error {
		sent[key].holder = holder
		return nil
	})
	return rest, err
}
