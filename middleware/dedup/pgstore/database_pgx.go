package pgstore

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/internal/sqltable"
)

type pgxDatabase struct{ pool *pgxpool.Pool }

func (db pgxDatabase) exec(ctx context.Context, query string, args ...any) error {
	_, err := db.pool.Exec(ctx, query, args...)
	return err
}

func (db pgxDatabase) queryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return db.pool.QueryRow(ctx, query, args...)
}

func (db pgxDatabase) execReadCommitted(ctx context.Context, query string, args ...any) (rows int64, err error) {
	err = sqltable.ReadCommitted(ctx, db.pool, func(batch *pgx.Batch) {
		batch.Queue(query, args...).Exec(func(tag pgconn.CommandTag) error {
			rows = tag.RowsAffected()
			return nil
		})
	})
	return rows, err
}

func beginBatch() *pgx.Batch {
	batch := &pgx.Batch{}
	batch.BeginTx(pgx.TxOptions{})
	return batch
}

func (db pgxDatabase) begin(ctx context.Context, first *statement, into ...any) (transaction, error) {
	conn, err := db.pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	batch := beginBatch()
	if first != nil {
		batch.Queue(first.query, first.args...).QueryRow(func(row pgx.Row) error { return row.Scan(into...) })
	}
	results := conn.SendBatch(ctx, batch)
	tx := &pgxTransaction{results.Tx(), conn}
	if err := results.Close(); err != nil {
		_ = tx.rollback(ctx)
		return nil, err
	}
	return tx, nil
}

// pgxTransaction is also the handler's [pgx.Tx].
type pgxTransaction struct {
	pgx.Tx
	conn *pgxpool.Conn
}

// closedTx refuses every call. pgx does not notice a COMMIT in a batch, and would let a
// handler that kept its transaction use a connection that has gone back to the pool.
var closedTx = pgx.FailedBatchResults(beginBatch(), pgx.ErrTxClosed).Tx()

func (t *pgxTransaction) exec(ctx context.Context, query string, args ...any) error {
	_, err := t.Exec(ctx, query, args...)
	return err
}

func (t *pgxTransaction) queryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return t.QueryRow(ctx, query, args...)
}

func (t *pgxTransaction) commit(ctx context.Context, last *statement) error {
	if t.ended() {
		return pgx.ErrTxClosed
	}
	if last == nil {
		return t.Commit(ctx)
	}
	var batch pgx.Batch
	batch.Queue(last.query, last.args...)
	batch.Queue("COMMIT")
	err := t.SendBatch(ctx, &batch).Close()
	if t.ended() {
		t.Tx = closedTx
	}
	return err
}

func (t *pgxTransaction) ended() bool { return t.conn.Conn().PgConn().TxStatus() == 'I' }

func (t *pgxTransaction) rollback(ctx context.Context) error {
	defer t.conn.Release()
	return t.Rollback(ctx)
}
