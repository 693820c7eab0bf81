package pgstore

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/millpond-go/millpond/internal/sqltable"
)

const (
	sweepStep    = 1000
	sweepTimeout = 30 * time.Second
)

// layout is what tells a store's table from an inbox's. In its SQL, {table} and {index} stand for names.
type layout struct {
	defaultName string
	create      string
	expired     string // the condition under which a row may be deleted
}

// table is what a store and an inbox share.
type table struct {
	sqltable.Table
	db     database
	layout layout

	sweepEvery time.Duration
	logger     *slog.Logger
	sweeping   atomic.Bool
	swept      atomic.Pointer[time.Time]
}

func newTable(db database, layout layout, config Config) (*table, error) {
	names, err := sqltable.New("pgstore", config.Schema, cmp.Or(config.Table, layout.defaultName), "_expiry")
	if err != nil {
		return nil, err
	}
	if config.SweepEvery < 0 {
		return nil, fmt.Errorf("pgstore: SweepEvery is %s; use a positive duration, or pgstore.NoSweep", config.SweepEvery)
	}
	return &table{
		Table:      names,
		db:         db,
		layout:     layout,
		sweepEvery: cmp.Or(config.SweepEvery, defaultSweepEvery),
		logger:     cmp.Or(config.Logger, slog.Default()),
	}, nil
}

func (t *table) create(ctx context.Context) (err error) {
	defer func() { err = t.Explain(err) }()
	tx, err := t.db.begin(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.rollback(ctx) //nolint:errcheck // nothing to undo after a commit

	err = t.Create(t.layout.create,
		func(query string) error { return tx.exec(ctx, query) },
		func(query string, arg any) pgx.Row { return tx.queryRow(ctx, query, arg) })
	if err != nil {
		return err
	}
	return tx.commit(ctx, nil)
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
			t.logger.Warn("cannot delete expired dedup keys", "error", t.Explain(err))
		}
		t.swept.Store(new(time.Now()))
	}()
}

// sweep works in short transactions that wait for no lock.
func (t *table) sweep() error {
	query := t.Expand(`DELETE FROM {table} WHERE key = ANY (ARRAY(
	SELECT key FROM {table} WHERE ` + t.layout.expired + ` ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))`)
	for {
		ctx, cancel := context.WithTimeout(context.Background(), sweepTimeout)
		deleted, err := t.db.execReadCommitted(ctx, query, sweepStep)
		cancel()
		if err != nil || deleted < sweepStep {
			return err
		}
	}
}
