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

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/internal/sqltable"
)

// DefaultName is the table's name unless [Config] gives another.
const DefaultName = "millpond_dead_letters"

// The table is a stored format; docs/formats.md describes it.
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
	pool *pgxpool.Pool
	sql  sqltable.Table
}

// New does not touch the database. Call [Table.CreateTable], or run [Table.SQL] as a migration.
func New(pool *pgxpool.Pool, config Config) (*Table, error) {
	if pool == nil {
		return nil, errors.New("pgtable: the pool is nil")
	}
	sql, err := sqltable.New("pgtable", config.Schema, cmp.Or(config.Table, DefaultName), "_queue")
	if err != nil {
		return nil, err
	}
	return &Table{pool: pool, sql: sql}, nil
}

// SQL returns the statements that create the table, for your own migration tool.
func (t *Table) SQL() string { return t.sql.Expand(createSQL) }

// CreateTable creates the table unless it exists. Many instances may call it at once.
func (t *Table) CreateTable(ctx context.Context) error {
	return t.sql.CreateIn(ctx, t.pool, createSQL)
}
