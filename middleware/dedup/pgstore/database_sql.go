package pgstore

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
)

type sqlDatabase struct{ db *sql.DB }

func (db sqlDatabase) exec(ctx context.Context, query string, args ...any) error {
	_, err := db.db.ExecContext(ctx, query, args...)
	return err
}

func (db sqlDatabase) queryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return db.db.QueryRowContext(ctx, query, args...)
}

func (db sqlDatabase) execReadCommitted(ctx context.Context, query string, args ...any) (int64, error) {
	tx, err := db.db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return 0, err
	}
	defer tx.Rollback() //nolint:errcheck // nothing to undo after a commit
	result, err := tx.ExecContext(ctx, query, args...)
	if err != nil {
		return 0, err
	}
	if err := tx.Commit(); err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// In database/sql one context bounds a whole transaction. So it gets one of its own,
// which the context of a step cancels only while that step runs.
func (db sqlDatabase) begin(ctx context.Context, first *statement, into ...any) (transaction, error) {
	txCtx, abort := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, abort)()
	tx, err := db.db.BeginTx(txCtx, nil)
	if err != nil {
		abort()
		return nil, err
	}
	t := sqlTransaction{tx, abort}
	if first != nil {
		if err := t.queryRow(ctx, first.query, first.args...).Scan(into...); err != nil {
			_ = t.rollback(ctx)
			return nil, err
		}
	}
	return t, nil
}

type sqlTransaction struct {
	tx    *sql.Tx
	abort context.CancelFunc
}

func (t sqlTransaction) exec(ctx context.Context, query string, args ...any) error {
	_, err := t.tx.ExecContext(ctx, query, args...)
	return err
}

func (t sqlTransaction) queryRow(ctx context.Context, query string, args ...any) pgx.Row {
	return t.tx.QueryRowContext(ctx, query, args...)
}

func (t sqlTransaction) commit(ctx context.Context, last *statement) error {
	if last != nil {
		if err := t.exec(ctx, last.query, last.args...); err != nil {
			return err
		}
	}
	return t.end(ctx, t.tx.Commit)
}

func (t sqlTransaction) rollback(ctx context.Context) error { return t.end(ctx, t.tx.Rollback) }

func (t sqlTransaction) end(ctx context.Context, step func() error) error {
	defer t.abort()
	defer context.AfterFunc(ctx, t.abort)()
	return step()
}
