package testenv

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"
)

// PostgresURL returns a URL on the shared PostgreSQL. Each call makes a fresh schema, its search_path.
func PostgresURL(t testing.TB) string {
	t.Helper()
	shared, schema := sharedURL(t, postgresVar), Name(t)
	execSQL(t, shared, "CREATE SCHEMA "+schema)
	t.Cleanup(func() { execSQL(t, shared, "DROP SCHEMA "+schema+" CASCADE") })

	u := parseURL(t, shared)
	query := u.Query()
	query.Set("search_path", schema)
	u.RawQuery = query.Encode()
	return u.String()
}

func execSQL(t testing.TB, url, statement string) {
	t.Helper()
	// Not t.Context: that has ended by the time cleanups call this.
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	conn, err := pgx.Connect(ctx, url)
	require.NoError(t, err)
	defer conn.Close(ctx)
	_, err = conn.Exec(ctx, statement)
	require.NoError(t, err, statement)
}
