package pgstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	sweepStep    = 1000
	sweepTimeout = 30 * time.Second

	undefinedTable = "42P01"
)

// layout is what tells a store's table from an inbox's. In its SQL, {table} and {index} stand for names.
type layout struct {
	defaultName string
	create      string
	expired     string // the condition under which a row may be deleted
}

// table is what a store and an inbox share.
type table struct {
	db     database
	layout layout
	name   string // quoted
	index  string // quoted

	sweepEvery time.Duration
	logger     *slog.Logger
	sweeping   atomic.Bool
	swept      atomic.Pointer[time.Time]
}

func newTable(db database, layout layout, config Config) (*table, error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	bare := cmp.Or(config.Table, layout.defaultName)
	name := pgx.Identifier{bare}
	if config.Schema != "" {
		name = pgx.Identifier{config.Schema, bare}
	}
	return &table{
		db:         db,
		layout:     layout,
		name:       name.Sanitize(),
		index:      pgx.Identifier{bare + indexSuffix}.Sanitize(),
		sweepEvery: cmp.Or(config.SweepEvery, defaultSweepEvery),
		logger:     cmp.Or(config.Logger, slog.Default()),
	}, nil
}

func (t *table) expand(query string) string {
	return strings.NewReplacer("{table}", t.name, "{index}", t.index).Replace(query)
}

func (t *table) create(ctx context.Context) (err error) {
	defer func() { err = t.explain(err) }()
	tx, err := t.db.begin(ctx)
	if err != nil {
		return err
	}
	defer tx.rollback(ctx) //nolint:errcheck // nothing to undo after a commit

	// IF NOT EXISTS alone fails when two sessions race.
	if _, err := tx.exec(ctx, `SELECT pg_advisory_xact_lock(hashtextextended('millpond create table', 0))`); err != nil {
		return err
	}
	// Even when it has nothing to do, CREATE INDEX waits for running handlers and blocks new ones.
	var exists bool
	if err := tx.queryRow(ctx, `SELECT to_regclass($1) IS NOT NULL`, t.name).Scan(&exists); err != nil || exists {
		return err
	}
	if _, err := tx.exec(ctx, t.expand(t.layout.create)); err != nil {
		return err
	}
	return tx.commit(ctx)
}

// sweepIfDue starts a sweep that ends by itself, so an idle table has no goroutine.
func (t *table) sweepIfDue() {
	last := t.swept.Load()
	if t.sweepEvery == NoSweep || (last != nil && time.Since(*last) < t.sweepEvery) || !t.sweeping.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer t.sweeping.Store(false)
		if err := t.sweep(); err != nil {
			t.logger.Warn("cannot delete expired dedup keys", "error", t.explain(err))
		}
		t.swept.Store(new(time.Now()))
	}()
}

// sweep works in short transactions that wait for no lock.
func (t *table) sweep() error {
	query := t.expand(`DELETE FROM {table} WHERE key = ANY (ARRAY(
	SELECT key FROM {table} WHERE ` + t.layout.expired + ` ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))`)
	for {
		ctx, cancel := context.WithTimeout(context.Background(), sweepTimeout)
		deleted, err := t.db.exec(ctx, query, sweepStep)
		cancel()
		if err != nil || deleted < sweepStep {
			return err
		}
	}
}

// explain names the table in an error from one of our own statements.
func (t *table) explain(err error) error {
	if err == nil {
		return nil
	}
	if state, ok := errors.AsType[sqlError](err); ok && state.SQLState() == undefinedTable {
		return fmt.Errorf("pgstore: table %s does not exist; call CreateTable, or run its SQL as a migration: %w", t.name, err)
	}
	return fmt.Errorf("pgstore: table %s: %w", t.name, err)
}

// sqlError is a server's error, from pgx or lib/pq.
type sqlError interface {
	error
	SQLState() string
}
