package pgstore

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
)

type txKey struct{}

// Tx returns the transaction of a handler whose inbox came from [NewInbox], and otherwise nil.
// Leave it open: the inbox commits it if the handler succeeds, and rolls it back if not.
func Tx(ctx context.Context) pgx.Tx {
	tx, _ := ctx.Value(txKey{}).(pgx.Tx)
	return tx
}

// SQLTx is [Tx] for an inbox from [NewSQLInbox].
func SQLTx(ctx context.Context) *sql.Tx {
	t, _ := ctx.Value(txKey{}).(sqlTransaction)
	return t.tx
}
