package examples

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

func TestStockMoves(t *testing.T) {
	t.Parallel()
	broker, database := testenv.AMQPURL(t), testenv.PostgresURL(t)
	p := start(t, []string{"AMQP_URL=" + broker, "POSTGRES_URL=" + database}, "stockmoves", "-speed=600")
	require.Eventually(t, func() bool {
		return testenv.Depth(t, broker, "moves.dlq") == 2 && len(p.logged("millpond: duplicate")) > 0
	}, testpond.Patience, 10*testpond.Tick)
	p.interrupt()

	conn, err := pgx.Connect(t.Context(), database)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	var rows, skus int
	require.NoError(t, conn.QueryRow(t.Context(), "SELECT count(*), count(DISTINCT sku) FROM stock_moves").Scan(&rows, &skus))
	assert.Equal(t, [2]int{250, 250}, [2]int{rows, skus})
	assert.Less(t, len(p.logged("writing")), 50)
}
