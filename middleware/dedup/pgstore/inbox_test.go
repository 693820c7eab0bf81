package pgstore_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/retry"
)

var errBroken = errors.New("broken")

// fixture is an inbox on three connections through a proxy, and a table of effects.
type fixture struct {
	*pgstore.Inbox
	t      *testing.T
	direct *pgxpool.Pool
	proxy  *testenv.Proxy

	inTx, onPool func(ctx context.Context, query string) error
	commit       func(ctx context.Context) error
}

func withEachDriver(t *testing.T, test func(*testing.T, *fixture)) {
	withEachDriverAt(t, "read committed", test)
}

func withEachDriverAt(t *testing.T, level string, test func(*testing.T, *fixture)) {
	t.Parallel()
	config := pgstore.Config{Table: `In "box"`, SweepEvery: time.Millisecond, Logger: slog.New(slog.DiscardHandler)}
	for name, open := range map[string]func(*fixture) error{
		"pgx": func(f *fixture) (err error) {
			pool := connect(f.t, f.proxy.URL(), 3)
			f.inTx = func(ctx context.Context, query string) error { return errorOf(pgstore.Tx(ctx).Exec(ctx, query)) }
			f.onPool = func(ctx context.Context, query string) error { return errorOf(pool.Exec(ctx, query)) }
			f.commit = func(ctx context.Context) error { return pgstore.Tx(ctx).Commit(ctx) }
			f.Inbox, err = pgstore.NewInbox(pool, config)
			return err
		},
		"sql": func(f *fixture) error {
			db, err := sql.Open("pgx", f.proxy.URL())
			require.NoError(f.t, err)
			f.t.Cleanup(func() { db.Close() })
			db.SetMaxOpenConns(3)
			f.inTx = func(ctx context.Context, query string) error {
				return errorOf(pgstore.SQLTx(ctx).ExecContext(ctx, query))
			}
			f.onPool = func(ctx context.Context, query string) error { return errorOf(db.ExecContext(ctx, query)) }
			f.commit = func(ctx context.Context) error { return pgstore.SQLTx(ctx).Commit() }
			f.Inbox, err = pgstore.NewSQLInbox(db, config)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			url := withIsolation(testenv.PostgresURL(t), level)
			f := &fixture{t: t, direct: connect(t, url, 2), proxy: testenv.NewProxy(t, url)}
			require.NoError(t, open(f))
			require.NoError(t, f.CreateTable(t.Context()))
			exec(t, f.direct, "CREATE TABLE effects (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
			test(t, f)
		})
	}
}

func errorOf[T any](_ T, err error) error { return err }

// run writes an effect under key, and then does the rest.
func (f *fixture) run(key string, rest func(context.Context) error) error {
	return errorOf(f.Once(f.t.Context(), key, time.Hour, func(ctx context.Context) ([]*message.Message, error) {
		if err := f.inTx(ctx, "INSERT INTO effects VALUES (NULL)"); err != nil || rest == nil {
			return nil, err
		}
		return nil, rest(ctx)
	}))
}

func (f *fixture) effects() int { return number(f.t, f.direct, "SELECT count(*) FROM effects") }

func TestWritesAndKeyCommitTogetherOrNotAtAll(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		for want, fail := range map[string]func(context.Context) error{
			"broken":        func(context.Context) error { return errBroken },
			"duplicate key": func(ctx context.Context) error { return f.inTx(ctx, "INSERT INTO effects VALUES (1), (1)") },
			"is aborted":    func(ctx context.Context) error { _ = f.inTx(ctx, "SELECT 1/0"); return nil },
		} {
			err := f.run("k", fail)
			require.ErrorContains(t, err, want)
			require.NotErrorIs(t, err, dedup.ErrUnavailable)
			require.Zero(t, f.effects())
		}
		require.NoError(t, f.run("k", nil))
		require.NoError(t, f.run("k", nil))
		require.Equal(t, 1, f.effects())
	})
}

func TestAMessageWithNoKeyStillGetsATransaction(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		require.NoError(t, errors.Join(f.run("", nil), f.run("", nil)))
		require.Equal(t, 2, f.effects())
	})
}

func TestARunningHandlerBlocksNeitherADuplicateNorAStartingInstance(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		require.NoError(t, f.run("k", func(ctx context.Context) error {
			require.ErrorIs(t, f.run("k", nil), dedup.ErrInFlight)
			return f.CreateTable(ctx)
		}))
	})
}

func TestUnsentOutputsAreKeptWholePastTheWindow(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		want := []*message.Message{message.NewMessage("a\x00\xff", []byte{0, 0xff}), message.NewMessage("", nil)}
		want[0].Metadata.Set("k\xfe", "v\x00")
		calls := 0
		once := func() []*message.Message {
			outputs, err := f.Once(t.Context(), "k", time.Microsecond, func(context.Context) ([]*message.Message, error) {
				calls++
				return want, nil
			})
			require.NoError(t, err)
			return outputs
		}
		once()

		exec(t, f.direct, `INSERT INTO "In ""box""" VALUES ('canary', NULL, now())`)
		require.Eventually(t, func() bool {
			return f.run(testenv.Name(t), nil) == nil && number(t, f.direct, `SELECT count(*) FROM "In ""box""" WHERE key = 'canary'`) == 0
		}, patience, poll)

		again := once()
		require.Equal(t, 1, calls)
		require.Len(t, again, 2)
		require.True(t, want[0].Equals(again[0]) && want[1].Equals(again[1]))

		require.NoError(t, f.Published(t.Context(), "k"))
		once()
		require.Equal(t, 2, calls, "once they are sent, the key expires")
	})
}

func TestHandlersThatAlsoUseThePoolDoNotDeadlock(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		var wg sync.WaitGroup
		for i := range 20 {
			wg.Go(func() {
				assert.NoError(t, f.run(fmt.Sprint(i), func(ctx context.Context) error { return f.onPool(ctx, "SELECT 1") }))
			})
		}
		wg.Wait()
		require.Equal(t, 20, f.effects())
	})
}

func TestAnOutageIsNotTheHandlersFailure(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		outage := func() { f.proxy.Refuse(); f.proxy.Cut() }
		for name, rest := range map[string]func(context.Context) error{
			"in the handler": func(ctx context.Context) error { outage(); return f.inTx(ctx, "SELECT 1") },
			"at the commit":  func(context.Context) error { outage(); return nil },
		} {
			before := f.effects()
			require.ErrorIs(t, f.run(name, rest), dedup.ErrUnavailable, name)
			require.ErrorIs(t, f.run(name, nil), dedup.ErrUnavailable, name)
			f.proxy.Restore()
			require.Eventually(t, func() bool { return f.run(name, nil) == nil }, patience, poll)
			require.Equal(t, before+1, f.effects())
		}
	})
}

func TestATimeoutThatCostsTheConnectionIsTheHandlersFailure(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		err := f.run("k", func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			defer cancel()
			return f.inTx(ctx, "SELECT pg_sleep(10)")
		})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NotErrorIs(t, err, dedup.ErrUnavailable)
		require.False(t, retry.IsPermanent(err))
	})
}

func TestAHandlerThatCommitsByItselfIsToldSo(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		err := f.run("k", f.commit)
		require.ErrorContains(t, err, "leave Commit and Rollback to the inbox")
		require.True(t, retry.IsPermanent(err))
	})
}

func TestAMissingInboxTableIsNamedAndCostsNoRetry(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		exec(t, f.direct, `DROP TABLE "In ""box"""`)
		err := f.run("k", nil)
		require.ErrorIs(t, err, dedup.ErrUnavailable)
		require.ErrorContains(t, err, "does not exist; call CreateTable")
	})
}
