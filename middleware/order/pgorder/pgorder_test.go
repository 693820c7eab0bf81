package pgorder_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/ordertest"
	"github.com/millpond-go/millpond/middleware/order/pgorder"
)

func connect(t testing.TB, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func open(t testing.TB, url string) *pgorder.Store {
	store, err := pgorder.New(connect(t, url), pgorder.Config{})
	require.NoError(t, err)
	require.NoError(t, store.CreateTable(t.Context()))
	return store
}

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, setting := range map[string]string{
		"defaults":        "",
		"serializable":    "&default_transaction_isolation=serializable",
		"simple protocol": "&default_query_exec_mode=simple_protocol",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := open(t, testenv.PostgresURL(t)+setting)
			ordertest.Run(t, func(*testing.T) order.Store { return store })
		})
	}
}

func TestASaveThatArrivesLateUndoesNothing(t *testing.T) {
	t.Parallel()
	ctx, url := t.Context(), testenv.PostgresURL(t)
	store := open(t, url)
	_, _, err := store.Lease(ctx, "orders", "ann", time.Minute)
	require.NoError(t, err)

	config, err := pgxpool.ParseConfig(url)
	require.NoError(t, err)
	config.PrepareConn = func(context.Context, *pgx.Conn) (bool, error) {
		return store.Save(ctx, "orders", "ann", map[string][]byte{"a": {2}, "b": {2}})
	}
	pool, err := pgxpool.NewWithConfig(ctx, config)
	require.NoError(t, err)
	defer pool.Close()
	late, err := pgorder.New(pool, pgorder.Config{})
	require.NoError(t, err)
	_, err = late.Save(ctx, "orders", "ann", map[string][]byte{"a": {1}, "b": nil})
	require.ErrorContains(t, err, "overtaken")
	records, err := store.Load(ctx, "orders")
	require.NoError(t, err)
	require.Equal(t, map[string][]byte{"a": {2}, "b": {2}}, records)
}

func TestSetUp(t *testing.T) {
	t.Parallel()
	ctx, pool := t.Context(), connect(t, testenv.PostgresURL(t)+"&default_transaction_isolation=serializable")
	_, err := pgorder.New(nil, pgorder.Config{})
	require.ErrorContains(t, err, "the pool is nil")
	_, err = pgorder.New(pool, pgorder.Config{Table: "app.order"})
	require.ErrorContains(t, err, "put the schema's name in Schema")

	migrated, err := pgorder.New(pool, pgorder.Config{Table: "order"})
	require.NoError(t, err)
	_, err = migrated.Owner(ctx, "orders")
	require.ErrorContains(t, err, `table "order" does not exist; call CreateTable`)
	_, err = pool.Exec(ctx, migrated.SQL())
	require.NoError(t, err)
	_, err = migrated.Owner(ctx, "orders")
	require.NoError(t, err)

	store, err := pgorder.New(pool, pgorder.Config{})
	require.NoError(t, err)
	var instances sync.WaitGroup
	for range 4 {
		instances.Go(func() { assert.NoError(t, store.CreateTable(ctx)) })
	}
	instances.Wait()
	_, err = pool.Exec(ctx, "SELECT queue, name, value, expires_at, last_call FROM millpond_order")
	require.NoError(t, err)
}
