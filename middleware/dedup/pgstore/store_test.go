package pgstore_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/testenv"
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

func TestStore(t *testing.T) {
	t.Parallel()
	store := newStore(t, connect(t, testenv.PostgresURL(t), 4), pgstore.Config{SweepEvery: poll})
	deduptest.Run(t, func(*testing.T) dedup.Store { return store })
}

func TestInstancesWithOverlappingBatchesDoNotDeadlock(t *testing.T) {
	t.Parallel()
	url := testenv.PostgresURL(t)
	var wg sync.WaitGroup
	for instance := range uint64(3) {
		store := newStore(t, connect(t, url, 4), pgstore.Config{SweepEvery: poll})
		for handler := range uint64(48) {
			wg.Go(func() {
				random, owner := rand.New(rand.NewPCG(instance, handler)), fmt.Sprint(instance, "-", handler)
				for range 15 {
					key := fmt.Sprint(random.IntN(200))
					_, err := store.Claim(t.Context(), key, owner, time.Minute)
					assert.NoError(t, err)
					if random.IntN(2) == 0 {
						assert.NoError(t, store.Commit(t.Context(), key, time.Millisecond))
					} else {
						assert.NoError(t, store.Release(t.Context(), key, owner))
					}
				}
			})
		}
	}
	wg.Wait()
}

func TestConcurrentCallsShareStatements(t *testing.T) {
	pool := connect(t, testenv.PostgresURL(t), 4)
	store := newStore(t, pool, pgstore.Config{})
	var wg sync.WaitGroup
	for h := range 256 {
		wg.Go(func() {
			for i := range 4 {
				assert.NoError(t, store.Commit(t.Context(), fmt.Sprint(h, "-", i), time.Minute))
			}
		})
	}
	wg.Wait()
	require.Less(t, number(t, pool, "SELECT count(DISTINCT xmin::text) FROM millpond_dedup"), 256)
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
	pool := connect(t, testenv.PostgresURL(t), 8)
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

// unbatched is the plain way, with one statement for each step.
type unbatched struct {
	dedup.Store
	pool *pgxpool.Pool
}

func (s unbatched) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedup.State, error) {
	_, err := s.pool.Exec(ctx, "INSERT INTO millpond_dedup VALUES ($1, $2, now() + $3) ON CONFLICT DO NOTHING", key, owner, lease)
	return dedup.Claimed, err
}

func (s unbatched) Commit(ctx context.Context, key string, window time.Duration) error {
	_, err := s.pool.Exec(ctx, "UPDATE millpond_dedup SET owner = NULL, expires_at = now() + $2 WHERE key = $1", key, window)
	return err
}

func BenchmarkStore(b *testing.B) {
	pool := connect(b, testenv.PostgresURL(b), 32)
	store := newStore(b, pool, pgstore.Config{})
	b.Run("batched", func(b *testing.B) { deduptest.Benchmark(b, store) })
	b.Run("unbatched", func(b *testing.B) { deduptest.Benchmark(b, unbatched{pool: pool}) })
}
