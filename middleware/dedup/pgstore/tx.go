package pgstore

import (
	"context"
	"database/sql"
	"fmt"
	"time"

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

// handlerTx is the transaction of one call.
type handlerTx struct {
	inbox *Inbox
	tx    transaction
	key   string // by which its lost connections are counted
	began time.Time
}

func (in *Inbox) begin(ctx context.Context, claim *statement, into ...any) (*handlerTx, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if err := in.slots.Acquire(ctx, 1); err != nil {
		return nil, in.unavailable(fmt.Errorf("no connection came free: %w", err))
	}
	began := time.Now()
	tx, err := in.table.db.begin(ctx, claim, into...)
	if err == nil {
		return &handlerTx{inbox: in, tx: tx, began: began}, nil
	}
	if in.slots.Release(1); isConflict(err) {
		return nil, conflictError{err}
	}
	return nil, in.unavailable(err)
}

func (t *handlerTx) run(ctx context.Context, handle func(context.Context) error) error {
	if err := handle(context.WithValue(ctx, txKey{}, t.tx)); err != nil {
		return t.inbox.handlerFailed(ctx, t.key, t.began, err, rollback(ctx, t.tx))
	}
	return nil
}

func (t *handlerTx) commit(ctx context.Context, last *statement) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commitTimeout)
	defer cancel()
	if err := t.tx.commit(ctx, last); err != nil {
		return t.inbox.commitFailed(t.key, t.began, err)
	}
	return nil
}

func (t *handlerTx) end(ctx context.Context) {
	_ = rollback(ctx, t.tx) // either way the transaction is over
	t.inbox.slots.Release(1)
}

func rollback(ctx context.Context, tx transaction) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
	defer cancel()
	return tx.rollback(ctx)
}
