package pgstore

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// These hide the difference between pgx and database/sql.
type (
	querier interface {
		exec(ctx context.Context, query string, args ...any) (rows int64, err error)
		queryRow(ctx context.Context, query string, args ...any) pgx.Row
	}
	database interface {
		querier
		// begin returns a transaction that outlives ctx.
		begin(ctx context.Context) (transaction, error)
	}
	transaction interface {
		querier
		commit(ctx context.Context) error
		rollback(ctx context.Context) error
	}
)

type pgxQuerier struct {
	conn interface {
		Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
		QueryRow(context.Context, string, ...any) pgx.Row
	}
}

func (q pgxQuerier) exec(ctx context.Context, query string, args ...any) (int64, error) {
	tag, err := q.conn.Exec(ctx, query, args...)
	return tag.RowsAffected(), err
}

func (q pgxQuerier) queryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return q.conn.QueryRow(ctx, query, args...)
}

type pgxDatabase struct {
	pgxQuerier
	pool *pgxpool.Pool
}

func fromPool(pool *pgxpool.Pool) database { return pgxDatabase{pgxQuerier{pool}, pool} }

func (db pgxDatabase) begin(ctx context.Context) (transaction, error) {
	tx, err := db.pool.Begin(ctx)
	return pgxTransaction{pgxQuerier{tx}, tx}, err
}

type pgxTransaction struct {
	pgxQuerier
	tx pgx.Tx
}

func (t pgxTransaction) commit(ctx context.Context) error   { return t.tx.Commit(ctx) }
func (t pgxTransaction) rollback(ctx context.Context) error { return t.tx.Rollback(ctx) }

type sqlQuerier struct {
	conn interface {
		ExecContext(context.Context, string, ...any) (sql.Result, error)
		QueryRowContext(context.Context, string, ...any) *sql.Row
	}
}

func (q sqlQuerier) exec(ctx context.Context, query string, args ...any) (int64, error) {
	result, err := q.conn.ExecContext(ctx, query, args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (q sqlQuerier) queryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return q.conn.QueryRowContext(ctx, query, args...)
}

type sqlDatabase struct {
	sqlQuerier
	db *sql.DB
}

func fromDB(db *sql.DB) database { return sqlDatabase{sqlQuerier{db}, db} }

// In database/sql one context bounds a whole transaction. So it gets one of its own,
// which the context of a step cancels only while that step runs.
func (db sqlDatabase) begin(ctx context.Context) (transaction, error) {
	life, abort := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, abort)()
	tx, err := db.db.BeginTx(life, nil)
	if err != nil {
		abort()
	}
	return sqlTransaction{sqlQuerier{tx}, tx, abort}, err
}

type sqlTransaction struct {
	sqlQuerier
	tx    *sql.Tx
	abort context.CancelFunc
}

func (t sqlTransaction) commit(ctx context.Context) error   { return t.end(ctx, t.tx.Commit) }
func (t sqlTransaction) rollback(ctx context.Context) error { return t.end(ctx, t.tx.Rollback) }

func (t sqlTransaction) end(ctx context.Context, step func() error) error {
	defer t.abort()
	defer context.AfterFunc(ctx, t.abort)()
	return step()
}
