package pgorder_test

import (
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/testenv"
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
