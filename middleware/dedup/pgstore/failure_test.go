package pgstore_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/retry"
)

func oneOutput(context.Context) ([]*message.Message, error) {
	return []*message.Message{message.NewMessage("receipt", nil)}, nil
}

func TestUnrelatedMessagesDoNotConflictAtSerializable(t *testing.T) {
	withEachDriverAt(t, "serializable", func(t *testing.T, f *fixture) {
		var wg sync.WaitGroup
		for worker := range 4 {
			wg.Go(func() {
				for i := range 50 {
					key := fmt.Sprint(i, "-", worker)
					assert.NoError(t, errorOf(f.Once(t.Context(), key, time.Hour, oneOutput)))
					assert.NoError(t, f.Published(t.Context(), key))
				}
			})
		}
		wg.Wait()
	})
}

func TestRacingDuplicatesAtRepeatableReadAreInFlightAndNeverAnOutage(t *testing.T) {
	withEachDriverAt(t, "repeatable read", func(t *testing.T, f *fixture) {
		const keys = 60
		var wg sync.WaitGroup
		for range 3 {
			wg.Go(func() {
				for i := range keys {
					for err := f.run(fmt.Sprint(i), nil); err != nil && assert.ErrorIs(t, err, dedup.ErrInFlight); {
						err = f.run(fmt.Sprint(i), nil)
					}
					assert.NoError(t, f.Published(t.Context(), fmt.Sprint(i)))
				}
			})
		}
		wg.Wait()
		require.Equal(t, keys, f.effects())
	})
}

func TestAConflictAtTheCommitSpendsNoRetry(t *testing.T) {
	withEachDriverAt(t, "serializable", func(t *testing.T, f *fixture) {
		read := func(ctx context.Context) error { return f.inTx(ctx, "SELECT count(*) FROM effects") }
		err := f.run("first", func(ctx context.Context) error {
			require.NoError(t, read(ctx))
			return f.run("second", read) // each has read what the other writes
		})
		require.ErrorContains(t, err, "40001")
		require.ErrorIs(t, err, dedup.ErrInFlight)
		require.NoError(t, f.run("first", read))
		require.Equal(t, 2, f.effects())
	})
}

// dropConnection has the server end the transaction's session, and no other.
func (f *fixture) dropConnection(ctx context.Context) {
	name := testenv.Name(f.t)
	assert.NoError(f.t, f.inTx(ctx, "SET application_name = "+name))
	assert.NoError(f.t, errorOf(f.direct.Exec(ctx, "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE application_name = $1", name)))
}

func TestADroppedConnectionSpendsNoRetryThoughTheDatabaseAnswers(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		for key, rest := range map[string]func(context.Context) error{
			"in the handler": func(ctx context.Context) error { f.dropConnection(ctx); return f.inTx(ctx, "SELECT 1") },
			"at the commit":  func(ctx context.Context) error { f.dropConnection(ctx); return nil },
		} {
			require.ErrorIs(t, f.run(key, rest), dedup.ErrUnavailable, key)
			require.NoError(t, f.run(key, nil), key)
		}
		err := errorOf(f.Once(t.Context(), "with outputs", time.Hour, func(ctx context.Context) ([]*message.Message, error) {
			f.dropConnection(ctx)
			return oneOutput(ctx)
		}))
		require.ErrorIs(t, err, dedup.ErrUnavailable)
		require.Equal(t, 2, f.effects())
	})
}

func TestAHandlerThatKeepsEndingItsOwnSessionSpendsItsRetries(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		endSession := func(ctx context.Context) error { return f.inTx(ctx, "SELECT pg_terminate_backend(pg_backend_pid())") }
		for _, key := range []string{"k", ""} {
			run := func() (err error) { // the ended session may hold the key a moment longer
				for err = dedup.ErrInFlight; err == dedup.ErrInFlight; { //nolint:errorlint // only the bare sentinel
					err = f.run(key, endSession)
				}
				return err
			}
			for range 5 {
				require.ErrorIs(t, run(), dedup.ErrUnavailable)
				require.NoError(t, f.run("", nil), "a healthy message in between")
			}
			for range 2 {
				err := run()
				require.ErrorContains(t, err, "keeps losing its connection")
				require.NotErrorIs(t, err, dedup.ErrUnavailable)
				require.False(t, retry.IsPermanent(err))
			}
		}
		require.ErrorIs(t, f.run("another", endSession), dedup.ErrUnavailable)
	})
}
