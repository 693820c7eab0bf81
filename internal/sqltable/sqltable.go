// Package sqltable names and creates the Postgres tables of Millpond's stores.
package sqltable

import (
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

const (
	maxName        = 63 // Postgres would cut a longer one short
	undefinedTable = "42P01"
)

// Table is a table with at most one named index.
type Table struct {
	// Name is quoted, and has its schema if one was given.
	Name string

	owner string
	names *strings.Replacer
}

// New checks and quotes the names. owner is the package that errors speak for.
func New(owner, schema, table, indexSuffix string) (Table, error) {
	switch maxTable := maxName - len(indexSuffix); {
	case len(table) > maxTable || strings.ContainsRune(table, 0):
		return Table{}, fmt.Errorf("%s: Table is %.80q; use at most %d bytes, and no NUL", owner, table, maxTable)
	case strings.Contains(table, "."):
		return Table{}, fmt.Errorf("%s: Table is %q; put the schema's name in Schema", owner, table)
	case len(schema) > maxName || strings.ContainsRune(schema, 0):
		return Table{}, fmt.Errorf("%s: Schema is %.80q; use at most %d bytes, and no NUL", owner, schema, maxName)
	}
	name := pgx.Identifier{table}
	if schema != "" {
		name = pgx.Identifier{schema, table}
	}
	names := strings.NewReplacer("{table}", name.Sanitize(), "{index}", pgx.Identifier{table + indexSuffix}.Sanitize())
	return Table{Name: name.Sanitize(), owner: owner, names: names}, nil
}

// Expand puts the names in place of {table} and {index}.
func (t Table) Expand(query string) string { return t.names.Replace(query) }

// Create runs statements, expanded, unless the table exists. Many instances may call it at
// once. exec and queryRow must belong to one transaction, which the caller commits.
func (t Table) Create(statements string, exec func(query string) error, queryRow func(query string, arg any) pgx.Row) error {
	// IF NOT EXISTS alone fails when two connections race.
	if err := exec(`SELECT pg_advisory_xact_lock(hashtextextended('millpond create table', 0))`); err != nil {
		return err
	}
	// Even when it has nothing to do, CREATE INDEX waits for running writers and blocks new ones.
	var exists bool
	if err := queryRow(`SELECT to_regclass($1) IS NOT NULL`, t.Name).Scan(&exists); err != nil || exists {
		return err
	}
	return exec(t.Expand(statements))
}

// Explain names the table in an error from one of our own statements. It passes nil on.
func (t Table) Explain(err error) error {
	if err == nil {
		return nil
	}
	if State(err) == undefinedTable {
		return fmt.Errorf("%s: table %s does not exist; call CreateTable, or run its SQL as a migration: %w", t.owner, t.Name, err)
	}
	return fmt.Errorf("%s: table %s: %w", t.owner, t.Name, err)
}

// State returns the SQLSTATE code of a server's error, and otherwise "".
func State(err error) string {
	if server, ok := errors.AsType[sqlError](err); ok {
		return server.SQLState()
	}
	return ""
}

// sqlError is a server's error, from pgx or lib/pq.
type sqlError interface {
	error
	SQLState() string
}
