package pgstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/millpond-go/millpond/internal/sqltable"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/retry"
)

// handlerFailed says whose failure err is, given how the rollback after it went.
func (in *Inbox) handlerFailed(ctx context.Context, key string, began time.Time, err, rollbackErr error) error {
	switch {
	case rollbackErr == nil:
		return err
	case isEnded(rollbackErr):
		return endedByHandler(errors.Join(err, rollbackErr))
	case (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)) && in.answers(ctx):
		return err // a driver closes the connection of a statement that times out
	}
	return in.connectionLost(key, began, err)
}

// commitFailed says whose failure err is. The handler has succeeded.
func (in *Inbox) commitFailed(key string, began time.Time, err error) error {
	switch {
	case isEnded(err):
		return endedByHandler(err)
	case isConflict(err):
		return conflictError{err}
	case errors.Is(err, pgx.ErrTxCommitRollback):
		return fmt.Errorf("the handler's transaction is aborted, as one of its statements failed: %w", err)
	}
	err = fmt.Errorf("cannot commit the handler's transaction: %w", err)
	if isDisconnect(err) {
		return in.connectionLost(key, began, err)
	}
	return err
}

// connectionLost spends no retry, unless it keeps happening to one message: the error cannot
// tell a failover from a handler that ends its own session, which must run out of retries.
func (in *Inbox) connectionLost(key string, began time.Time, err error) error {
	if in.drops.excuse(key, began) {
		return in.unavailable(err)
	}
	return fmt.Errorf("the handler's transaction keeps losing its connection: %w", err)
}

func (in *Inbox) answers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stepTimeout)
	defer cancel()
	return in.table.db.exec(ctx, "SELECT 1") == nil
}

func (in *Inbox) unavailable(err error) error {
	return fmt.Errorf("%w: %w", dedup.ErrUnavailable, in.table.Explain(err))
}

// If it was a commit, a retry would pass for a duplicate and the outputs be lost unseen.
func endedByHandler(err error) error {
	return retry.Permanent(fmt.Errorf("the handler ended the inbox's transaction; leave Commit and Rollback to the inbox: %w", err))
}

// conflictError matches [dedup.ErrInFlight], since another transaction is in the way and the database is well.
type conflictError struct{ cause error }

func (e conflictError) Error() string {
	return "the inbox's transaction conflicted with another: " + e.cause.Error()
}

func (e conflictError) Unwrap() []error { return []error{dedup.ErrInFlight, e.cause} }

func isEnded(err error) bool { return errors.Is(err, pgx.ErrTxClosed) || errors.Is(err, sql.ErrTxDone) }

func isConflict(err error) bool {
	const serializationFailure, deadlock = "40001", "40P01"
	state := sqltable.State(err)
	return state == serializationFailure || state == deadlock
}

// isDisconnect reports whether the server gave no answer, or ended the session.
func isDisconnect(err error) bool {
	const connectionClass, shutdownClass, idleTimeout, transactionTimeout = "08", "57P", "25P03", "25P04"
	state := sqltable.State(err)
	return state == "" || strings.HasPrefix(state, connectionClass) || strings.HasPrefix(state, shutdownClass) ||
		state == idleTimeout || state == transactionTimeout
}
