package pgstore_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/deduptest"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
)

const patience, poll = time.Minute, 10 * time.Millisecond

func connect(t testing.TB, url string, connections int32) *pgxpool.Pool {
	config, err := pgxpool.ParseConfig(url)
	require.NoError(t, err)
	config.MaxConns = connections
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func newStore(t testing.TB, pool *pgxpool.Pool, config pgstore.Config) *pgstore.Store {
	store, err := pgstore.New(pool, config)
	require.NoError(t, err)
	require.NoError(t, store.CreateTable(t.Context()))
	return store
}

func exec(t testing.TB, pool *pgxpool.Pool, query string) {
	t.Helper()
	_, err := pool.Exec(t.Context(), query)
	require.NoError(t, err)
}

func number(t require.TestingT, pool *pgxpool.Pool, query string) (n int) {
	require.NoError(t, pool.QueryRow(context.Background(), query).Scan(&n))
	return n
}

func awaitNumber(t *testing.T, pool *pgxpool.Pool, query string, want int) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) { assert.Equal(c, want, number(c, pool, query)) }, patience, poll)
}

// atEachLevel runs test with a URL whose connections default to each isolation level.
func atEachLevel(t *testing.T, test func(t *testing.T, url string)) {
	t.Parallel()
	for _, level := range []string{"read committed", "repeatable read", "serializable"} {
		t.Run(level, func(t *testing.T) {
			t.Parallel()
			test(t, withIsolation(testenv.PostgresURL(t), level))
		})
	}
}

func withIsolation(url, level string) string {
	return url + "&default_transaction_isolation=" + strings.ReplaceAll(level, " ", "%20")
}

func TestStore(t *testing.T) {
	atEachLevel(t, func(t *testing.T, url string) {
		var store dedup.BatchStore = newStore(t, connect(t, url, 4), pgstore.Config{SweepEvery: poll})
		deduptest.Run(t, func(*testing.T) dedup.Store { return store })
	})
}

func TestInstancesWithOverlappingBatchesNeitherDeadlockNorConflict(t *testing.T) {
	atEachLevel(t, func(t *testing.T, url string) {
		var wg sync.WaitGroup
		for instance := range uint64(3) {
			store := newStore(t, connect(t, url, 4), pgstore.Config{SweepEvery: poll})
			for subscription := range uint64(3) {
				wg.Go(func() {
					random, owner := rand.New(rand.NewPCG(instance, subscription)), fmt.Sprint(instance, "-", subscription)
					for range 15 {
						var keys []string
						for _, n := range random.Perm(200)[:50] {
							keys = append(keys, fmt.Sprint(n))
						}
						assert.NoError(t, errorOf(store.ClaimAll(t.Context(), keys, owner, time.Minute)))
						assert.NoError(t, errorOf(store.Renew(t.Context(), keys[0], owner, time.Minute)))
						assert.NoError(t, store.CommitAll(t.Context(), keys[:25], time.Millisecond))
						assert.NoError(t, store.ReleaseAll(t.Context(), keys[25:], owner))
					}
				})
			}
		}
		wg.Wait()
	})
}

// countingConn counts writes, each of which pgx follows with a wait for the answer.
type countingConn struct {
	net.Conn
	writes *atomic.Int64
}

func (c countingConn) Write(p []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(p)
}

// countedPool has one connection. roundTrips counts those of a second run of work, when its statements are prepared.
func countedPool(t *testing.T, url string) (pool *pgxpool.Pool, roundTrips func(work func()) int) {
	config, err := pgxpool.ParseConfig(url)
	require.NoError(t, err)
	var writes atomic.Int64
	config.MaxConns = 1
	config.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	config.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		return countingConn{conn, &writes}, err
	}
	pool, err = pgxpool.NewWithConfig(context.Background(), config)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool, func(work func()) int {
		work()
		writes.Store(0)
		work()
		return int(writes.Load())
	}
}

func TestEachCallIsOneRoundTrip(t *testing.T) {
	atEachLevel(t, func(t *testing.T, url string) {
		pool, roundTrips := countedPool(t, url)
		store := newStore(t, pool, pgstore.Config{SweepEvery: pgstore.NoSweep})
		require.Equal(t, 4, roundTrips(func() {
			keys := []string{testenv.Name(t), "duplicate"}
			require.NoError(t, errorOf(store.ClaimAll(t.Context(), keys, "ann", time.Minute)))
			require.NoError(t, errorOf(store.Renew(t.Context(), keys[0], "ann", time.Minute)))
			require.NoError(t, store.ReleaseAll(t.Context(), keys, "ann"))
			require.NoError(t, store.CommitAll(t.Context(), keys, time.Minute))
		}))
	})
}

func TestTheStoreWorksInEachQueryModeThatPoolersNeed(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"cache_describe", "exec", "simple_protocol"} {
		url := withIsolation(testenv.PostgresURL(t), "serializable") + "&default_query_exec_mode=" + mode
		store, keys := newStore(t, connect(t, url, 2), pgstore.Config{}), []string{"b", "a"}
		require.NoError(t, store.Commit(t.Context(), "a", time.Minute), mode)
		states, err := store.ClaimAll(t.Context(), keys, "ann", time.Minute)
		require.NoError(t, err, mode)
		require.Equal(t, []dedup.State{dedup.Claimed, dedup.Committed}, states, mode)
		require.NoError(t, store.ReleaseAll(t.Context(), keys, "ann"), mode)
	}
}

func TestACallEndsWithItsContextWhileTheServerStalls(t *testing.T) {
	t.Parallel()
	proxy := testenv.NewProxy(t, testenv.PostgresURL(t))
	store := newStore(t, connect(t, proxy.URL(), 4), pgstore.Config{SweepEvery: pgstore.NoSweep})
	require.NoError(t, store.Commit(t.Context(), "k", time.Minute))
	proxy.Stall()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, store.Commit(ctx, "k", time.Minute), context.DeadlineExceeded)
	proxy.Restore()
	require.NoError(t, store.Commit(t.Context(), "k", time.Minute))
}

func TestACallThatWaitsForARowHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	pool := connect(t, testenv.PostgresURL(t), 4)
	store := newStore(t, pool, pgstore.Config{SweepEvery: pgstore.NoSweep})
	tx, err := pool.Begin(t.Context())
	require.NoError(t, err)
	var locker int
	require.NoError(t, tx.QueryRow(t.Context(), "INSERT INTO millpond_dedup VALUES ('locked', NULL, now()) RETURNING pg_backend_pid()").Scan(&locker))
	var wg sync.WaitGroup
	defer wg.Wait()
	defer tx.Rollback(t.Context()) //nolint:errcheck // the commit below checks that it has ended
	wg.Go(func() { assert.NoError(t, store.Commit(t.Context(), "locked", time.Minute)) })
	awaitNumber(t, pool, fmt.Sprintf("SELECT count(*) FROM pg_stat_activity WHERE %d = ANY (pg_blocking_pids(pid))", locker), 1)

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.NoError(t, errorOf(store.Claim(ctx, "other", "ann", time.Minute)))
}

func TestTheStoredFormat(t *testing.T) {
	pool := connect(t, testenv.PostgresURL(t), 4)
	store := newStore(t, pool, pgstore.Config{})
	require.NoError(t, errorOf(store.ClaimAll(t.Context(), []string{"a", "b"}, "ann", time.Minute)))
	require.NoError(t, store.CommitAll(t.Context(), []string{"b"}, time.Hour))
	require.Equal(t, 2, number(t, pool, `SELECT count(*) FROM millpond_dedup
		WHERE key = 'a' AND owner = 'ann' OR key = 'b' AND owner IS NULL AND expires_at > now() + interval '50 min'`))
}

func TestExpiredKeysAreDeletedInBoundedSteps(t *testing.T) {
	pool := connect(t, testenv.PostgresURL(t), 4)
	store := newStore(t, pool, pgstore.Config{})
	exec(t, pool, `INSERT INTO millpond_dedup SELECT n, NULL, now() - interval '1s' FROM generate_series(1, 2500) n;
		CREATE TABLE steps (deleted bigint);
		CREATE FUNCTION count_step() RETURNS trigger LANGUAGE plpgsql
			AS 'BEGIN INSERT INTO steps SELECT count(*) FROM gone; RETURN NULL; END';
		CREATE TRIGGER count_step AFTER DELETE ON millpond_dedup REFERENCING OLD TABLE AS gone EXECUTE FUNCTION count_step()`)
	_, err := store.Claim(t.Context(), "live", "ann", time.Hour)
	require.NoError(t, err)
	awaitNumber(t, pool, "SELECT count(*) FROM millpond_dedup", 1)
	require.Equal(t, 1000, number(t, pool, "SELECT max(deleted) FROM steps"))
}

func TestManyInstancesCreateAnOddlyNamedTableAtOnce(t *testing.T) {
	pool := connect(t, withIsolation(testenv.PostgresURL(t), "serializable"), 8)
	config := pgstore.Config{Table: `Keys"; $1 {table} 'é`}
	require.NoError(t, pool.QueryRow(t.Context(), "SELECT current_schema()").Scan(&config.Schema))
	store, err := pgstore.New(pool, config)
	require.NoError(t, err)
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() { assert.NoError(t, store.CreateTable(t.Context())) })
	}
	wg.Wait()
	require.NoError(t, store.Commit(t.Context(), "k", time.Hour))
	require.Equal(t, 1, number(t, pool, "SELECT count(*) FROM "+pgx.Identifier{config.Table}.Sanitize()))
}

func TestAMissingTableIsNamedAndItsSQLCreatesIt(t *testing.T) {
	pool := connect(t, testenv.PostgresURL(t), 4)
	store, err := pgstore.New(pool, pgstore.Config{})
	require.NoError(t, err)
	_, err = store.Claim(t.Context(), "k", "ann", time.Hour)
	require.ErrorContains(t, err, `table "millpond_dedup" does not exist; call CreateTable`)
	exec(t, pool, store.SQL())
	require.NoError(t, store.Commit(t.Context(), "k", time.Hour))
}

func TestABadConfigIsRefused(t *testing.T) {
	pool := connect(t, testenv.PostgresURL(t), 1)
	for want, config := range map[string]pgstore.Config{
		"use at most 56 bytes":        {Table: strings.Repeat("x", 57)},
		"put the schema's name in":    {Table: "app.keys"},
		`Schema is "a\x00"`:           {Schema: "a\x00"},
		"SweepEvery is -1s; use a po": {SweepEvery: -time.Second},
	} {
		_, err := pgstore.New(pool, config)
		require.ErrorContains(t, err, want)
	}
	_, err := pgstore.NewInbox(nil, pgstore.Config{})
	require.ErrorContains(t, err, "the database is nil")
}

func BenchmarkStore(b *testing.B) {
	deduptest.Benchmark(b, newStore(b, connect(b, testenv.PostgresURL(b), 32), pgstore.Config{}))
}
