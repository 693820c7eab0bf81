package sqltable

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// CreateIn is [Table.Create] in a transaction of its own.
func (t Table) CreateIn(ctx context.Context, pool *pgxpool.Pool, statements string) error {
	return t.Explain(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		return t.Create(statements,
			func(query string) error { _, err := tx.Exec(ctx, query); return err },
			func(query string, arg any) pgx.Row { return tx.QueryRow(ctx, query, arg) })
	}))
}

// ReadCommitted runs what queue adds as one transaction, in one round trip. At a stricter
// level, two statements on one row would make one of them fail.
func ReadCommitted(ctx context.Context, pool *pgxpool.Pool, queue func(*pgx.Batch)) error {
	var batch pgx.Batch
	batch.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
	queue(&batch)
	batch.Queue("COMMIT")
	return pool.SendBatch(ctx, &batch).Close()
}
