package pgstore_test

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
)

func TestTheInboxAddsTwoRoundTripsToAHandlersOwn(t *testing.T) {
	atEachLevel(t, func(t *testing.T, url string) {
		pool, roundTrips := countedPool(t, url)
		inbox, err := pgstore.NewInbox(pool, pgstore.Config{SweepEvery: pgstore.NoSweep})
		require.NoError(t, err)
		require.NoError(t, inbox.CreateTable(t.Context()))
		var kept pgx.Tx
		var key string
		once := func(outputs ...*message.Message) {
			require.NoError(t, errorOf(inbox.Once(t.Context(), key, time.Hour, func(ctx context.Context) ([]*message.Message, error) {
				kept = pgstore.Tx(ctx)
				return outputs, nil
			})))
			require.ErrorIs(t, errorOf(kept.Exec(t.Context(), "SELECT 1")), pgx.ErrTxClosed, "a transaction that the handler kept")
		}
		require.Equal(t, 2, roundTrips(func() { key = testenv.Name(t); once(message.NewMessage("receipt", nil)) }), "with outputs")
		require.Equal(t, 2, roundTrips(func() { once() }), "a duplicate")
		require.Equal(t, 2, roundTrips(func() { key = testenv.Name(t); once() }), "with none")
		require.Equal(t, 1, roundTrips(func() { require.NoError(t, inbox.Published(t.Context(), key)) }))
	})
}

func TestTheWindowIsWholeAfterAQuickHandlerAndASlowOne(t *testing.T) {
	withEachDriver(t, func(t *testing.T, f *fixture) {
		for _, seconds := range []string{"0", "0.7"} { // a minute's margin is 0.6s
			require.NoError(t, errorOf(f.Once(t.Context(), seconds, time.Minute, func(ctx context.Context) ([]*message.Message, error) {
				return nil, f.inTx(ctx, `CREATE TABLE "ended `+seconds+`" AS SELECT clock_timestamp() AS at FROM pg_sleep(`+seconds+`)`)
			})))
			require.Equal(t, 1, number(t, f.direct, `SELECT count(*) FROM "In ""box""", "ended `+seconds+`"
				WHERE key = '`+seconds+`' AND expires_at >= at + interval '1 min'`), seconds)
		}
	})
}
