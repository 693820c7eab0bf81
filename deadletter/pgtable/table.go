// Package pgtable parks messages in a Postgres table, where SQL can search them.
//
// Give a [Table] to poison.ParkIn to fill it, and to deadletter.Config to read, replay and
// purge it. While the database is down, a message waits in the broker and its handler is not
// called again.
package pgtable

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// DefaultName is the table's name unless [Config] gives another.
const DefaultName = "millpond_dead_letters"

const (
	maxName        = 63 // Postgres would cut a longer one short
	indexSuffix    = "_queue"
	undefinedTable = "42P01"
)

// The table is a stored format; docs/operating.md describes it.
const createSQL = `CREATE TABLE IF NOT EXISTS {table} (
	seq          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
	queue        text NOT NULL,
	id           text NOT NULL,
	uuid         text NOT NULL,
	handler      text NOT NULL,
	reason       text NOT NULL,
	cause        text NOT NULL,
	retries      integer NOT NULL,
	first_failed timestamptz,
	parked       timestamptz,
	envelope     jsonb NOT NULL,
	body         bytea NOT NULL,
	once         text UNIQUE
);
CREATE INDEX IF NOT EXISTS {index} ON {table} (queue, seq);
`

// Config names the table. Its zero value works.
type Config struct {
	// Table is the table's exact name. Zero means [DefaultName].
	Table string
	// Schema is the exact name of an existing schema. Zero leaves it to the search path.
	Schema string
}

// Table holds the dead letters of any number of work queues. It is a poison.Store and a deadletter.Store.
type Table struct {
	pool  *pgxpool.Pool
	name  string // quoted
	names *strings.Replacer
}

// New does not touch the database. Call [Table.CreateTable], or run [Table.SQL] as a migration.
func New(pool *pgxpool.Pool, config Config) (*Table, error) {
	bare := cmp.Or(config.Table, DefaultName)
	switch maxTable := maxName - len(indexSuffix); {
	case pool == nil:
		return nil, errors.New("pgtable: the pool is nil")
	case len(bare) > maxTable || strings.ContainsRune(bare, 0):
		return nil, fmt.Errorf("pgtable: Table is %.80q; use at most %d bytes, and no NUL", bare, maxTable)
	case strings.Contains(bare, "."):
		return nil, fmt.Errorf("pgtable: Table is %q; put the schema's name in Schema", bare)
	case len(config.Schema) > maxName || strings.ContainsRune(config.Schema, 0):
		return nil, fmt.Errorf("pgtable: Schema is %.80q; use at most %d bytes, and no NUL", config.Schema, maxName)
	}
	name := pgx.Identifier{bare}
	if config.Schema != "" {
		name = pgx.Identifier{config.Schema, bare}
	}
	names := strings.NewReplacer("{table}", name.Sanitize(), "{index}", pgx.Identifier{bare + indexSuffix}.Sanitize())
	return &Table{pool: pool, name: name.Sanitize(), names: names}, nil
}

// SQL returns the statements that create the table, for your own migration tool.
func (t *Table) SQL() string { return t.names.Replace(createSQL) }

// CreateTable creates the table unless it exists. Many instances may call it at once.
func (t *Table) CreateTable(ctx context.Context) error {
	return t.explain(pgx.BeginFunc(ctx, t.pool, func(tx pgx.Tx) error {
		// IF NOT EXISTS alone fails when two connections race.
		if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock(hashtextextended('millpond create table', 0))`); err != nil {
			return err
		}
		// Even when it has nothing to do, CREATE INDEX blocks writers.
		var exists bool
		if err := tx.QueryRow(ctx, `SELECT to_regclass($1) IS NOT NULL`, t.name).Scan(&exists); err != nil || exists {
			return err
		}
		_, err := tx.Exec(ctx, t.SQL())
		return err
	}))
}

func (t *Table) explain(err error) error {
	if err == nil {
		return nil
	}
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.Code == undefinedTable {
		return fmt.Errorf("pgtable: table %s does not exist; call CreateTable, or run its SQL as a migration: %w", t.name, err)
	}
	return fmt.Errorf("pgtable: table %s: %w", t.name, err)
}
