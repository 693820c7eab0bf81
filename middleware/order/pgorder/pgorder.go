// Package pgorder keeps the state of ordered queues in a Postgres table.
//
// Each call is one round trip on one of the pool's connections, and runs at read committed
// whatever the pool's default is. The lease is renewed twice a second, so give the store a pool
// that handlers cannot use up, such as a small one of its own.
package pgorder

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/internal/callnumber"
	"github.com/millpond-go/millpond/internal/sqltable"
)

// The table is a stored format. A queue's row with an empty name is its lease: the value is the
// owner, and only it has the last two columns. Every writer locks that row first.
const (
	defaultTable = "millpond_order"
	createSQL    = `CREATE TABLE IF NOT EXISTS {table} (
    queue      bytea NOT NULL,
    name       text COLLATE "C" NOT NULL,
    value      bytea NOT NULL,
    expires_at timestamptz,
    last_call  bigint,
    PRIMARY KEY (queue, name)
);
`
)

const (
	isLease  = ` WHERE queue = $1::bytea AND name = ''`
	ownerSQL = `SELECT coalesce((SELECT value FROM {table}` + isLease + `), '')`
	loadSQL  = `SELECT name, value FROM {table} WHERE queue = $1::bytea AND name <> ''`

	upsertLease = `INSERT INTO {table} AS lease (queue, name, value, expires_at, last_call)
VALUES ($1::bytea, '', '', '-infinity', 0) ON CONFLICT (queue, name) DO UPDATE `
	lockSQL = upsertLease + `SET value = lease.value WHERE false`

	// This and saveSQL take a queue, an owner and a call number first.
	leaseSQL = `UPDATE {table} SET value = $2::bytea,
	last_call = CASE WHEN value = $2::bytea THEN last_call ELSE $3::bigint END,
	expires_at = clock_timestamp() + $4::bigint * interval '1 microsecond'` + isLease + `
AND (value = $2::bytea OR expires_at <= clock_timestamp())`

	// It is one statement, so that a client that stalls while it sends the records holds no lock.
	saveSQL = `WITH checked AS (
	` + upsertLease + `SET last_call = greatest(lease.last_call, CASE WHEN lease.value = $2::bytea THEN $3::bigint END)
	RETURNING value IN ('', $2::bytea) AS owned, last_call <= $3::bigint AS latest
), deleted AS (
	DELETE FROM {table} WHERE queue = $1::bytea AND name = ANY ($4::text[]) AND (SELECT owned AND latest FROM checked)
), written AS (
	INSERT INTO {table} (queue, name, value)
	SELECT $1::bytea, name, value FROM unnest($5::text[], $6::bytea[]) AS record (name, value)
	WHERE (SELECT owned AND latest FROM checked)
	ON CONFLICT (queue, name) DO UPDATE SET value = excluded.value
)
SELECT owned, latest FROM checked`
)

// Config names the table. Its zero value works.
type Config struct {
	// Table is the table's exact name. Zero means millpond_order.
	Table string
	// Schema is the exact name of an existing schema. Zero leaves it to the search path.
	Schema string
}

// Store is an order.Store in a table, which any number of queues may share.
type Store struct {
	pool  *pgxpool.Pool
	table sqltable.Table
}

// New returns a store on pool, or what is wrong with config. It does not connect.
// Call [Store.CreateTable], or run [Store.SQL] as a migration.
func New(pool *pgxpool.Pool, config Config) (*Store, error) {
	if pool == nil {
		return nil, errors.New("pgorder: the pool is nil; give it an open pool")
	}
	table, err := sqltable.New("pgorder", config.Schema, cmp.Or(config.Table, defaultTable), "")
	if err != nil {
		return nil, err
	}
	return &Store{pool: pool, table: table}, nil
}

// CreateTable creates the table unless it exists. Many instances may call it at once.
func (s *Store) CreateTable(ctx context.Context) error {
	return s.table.CreateIn(ctx, s.pool, createSQL)
}

// SQL returns the statement that [Store.CreateTable] runs.
func (s *Store) SQL() string { return s.table.Expand(createSQL) }

// Owner implements order.Store.
func (s *Store) Owner(ctx context.Context, queue string) (string, error) {
	var owner []byte
	err := s.run(ctx, func(batch *pgx.Batch) {
		batch.Queue(s.table.Expand(ownerSQL), []byte(queue)).QueryRow(scan(&owner))
	})
	return string(owner), err
}

// Lease implements order.Store, by the server's clock.
func (s *Store) Lease(ctx context.Context, queue, owner string, ttl time.Duration) (previous string, held bool, err error) {
	var before []byte
	err = s.run(ctx, func(batch *pgx.Batch) {
		batch.Queue(s.table.Expand(lockSQL), []byte(queue))
		batch.Queue(s.table.Expand(ownerSQL), []byte(queue)).QueryRow(scan(&before))
		batch.Queue(s.table.Expand(leaseSQL), []byte(queue), []byte(owner), callnumber.Next(), ttl.Microseconds()).
			Exec(func(tag pgconn.CommandTag) error {
				held = tag.RowsAffected() == 1
				return nil
			})
	})
	return string(before), held && err == nil, err
}

// Load implements order.Store.
func (s *Store) Load(ctx context.Context, queue string) (map[string][]byte, error) {
	records := map[string][]byte{}
	err := s.run(ctx, func(batch *pgx.Batch) {
		batch.Queue(s.table.Expand(loadSQL), []byte(queue)).Query(func(rows pgx.Rows) error {
			var name string
			var record []byte
			_, err := pgx.ForEachRow(rows, []any{&name, &record}, func() error {
				records[name] = record
				return nil
			})
			return err
		})
	})
	if err != nil {
		return nil, err
	}
	return records, nil
}

// Save implements order.Store.
func (s *Store) Save(ctx context.Context, queue, owner string, records map[string][]byte) (bool, error) {
	var deleted, names []string
	var values [][]byte
	for name, record := range records {
		if record == nil {
			deleted = append(deleted, name)
		} else {
			names, values = append(names, name), append(values, record)
		}
	}
	var owned, latest bool
	err := s.run(ctx, func(batch *pgx.Batch) {
		batch.Queue(s.table.Expand(saveSQL), []byte(queue), []byte(owner), callnumber.Next(), deleted, names, values).
			QueryRow(scan(&owned, &latest))
	})
	if err == nil && owned && !latest {
		err = s.table.Explain(callnumber.ErrOvertaken)
	}
	return owned && err == nil, err
}

func (s *Store) run(ctx context.Context, queue func(*pgx.Batch)) error {
	return s.table.Explain(sqltable.ReadCommitted(ctx, s.pool, queue))
}

func scan(into ...any) func(pgx.Row) error {
	return func(row pgx.Row) error { return row.Scan(into...) }
}
