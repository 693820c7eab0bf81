package examples

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

func TestLedger(t *testing.T) {
	t.Parallel()
	url, database := testenv.AMQPURL(t), testenv.PostgresURL(t)
	p := start(t, []string{"AMQP_URL=" + url, "POSTGRES_URL=" + database}, "ledger", "-speed=120")
	booked := items(p.await(8, "booked"))

	life := func(account string) []string {
		return []string{
			account + ` {"kind":"open","cents":0}`, account + ` {"kind":"deposit","cents":500}`,
			account + ` {"kind":"withdraw","cents":200}`, account + ` {"kind":"close","cents":300}`,
		}
	}
	for _, account := range []string{"acct-1", "acct-2"} {
		assert.Equal(t, life(account), items(p.logged("booked", life(account)...)))
	}
	assert.Equal(t, life("acct-1")[1:], booked[5:], "the other account did not wait")

	conn, err := pgx.Connect(t.Context(), database)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	require.Eventually(t, func() bool {
		var closed int
		err := conn.QueryRow(t.Context(), `SELECT count(*) FROM accounts WHERE NOT open AND cents = 0`).Scan(&closed)
		return err == nil && closed == 2
	}, testpond.Patience, testpond.Tick)
	p.interrupt()
}
