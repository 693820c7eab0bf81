package pgstore

import (
	"context"

	"github.com/jackc/pgx/v5"
)

// database hides the difference between pgx and database/sql.
type database interface {
	exec(ctx context.Context, query string, args ...any) error
	queryRow(ctx context.Context, query string, args ...any) pgx.Row
	// execReadCommitted is for a statement that searches the table, and must conflict with no handler.
	execReadCommitted(ctx context.Context, query string, args ...any) (rows int64, err error)
	// begin returns a transaction that outlives ctx, at the connection's isolation level.
	// Unless first is nil, it runs first in it and scans its row.
	begin(ctx context.Context, first *statement, into ...any) (transaction, error)
}

// transaction holds a connection until rollback, which must follow even a commit.
type transaction interface {
	exec(ctx context.Context, query string, args ...any) error
	queryRow(ctx context.Context, query string, args ...any) pgx.Row
	// commit runs last before it, unless that is nil.
	commit(ctx context.Context, last *statement) error
	rollback(ctx context.Context) error
}

type statement struct {
	query string
	args  []any
}
