package console_test

import (
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/deadletter/console/internal/scene"
	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestReplayWhatAPondParkedInATable(t *testing.T) {
	t.Parallel()
	pool, err := pgxpool.New(t.Context(), testenv.PostgresURL(t))
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	table, err := pgtable.New(pool, pgtable.Config{})
	require.NoError(t, err)
	require.NoError(t, table.CreateTable(t.Context()))

	s := scene.New(t)
	r := testpond.New(t, millpond.Config{
		AMQP:    testpond.QueueConfig(s.URL, "classic"),
		Default: millpond.Policy{Poison: poison.Config{Action: poison.ParkIn(table)}},
	})
	var calls testpond.Calls
	r.Handle(1, func(msg *message.Message) error {
		if calls.Add(msg) == 1 {
			return retry.Permanent(assert.AnError)
		}
		return nil
	})
	r.Send(r.Queue, "a", "b")
	r.Await(delivery.Parked, 2)

	s.Connect(deadletter.Config{URL: s.URL, Store: table})
	root := s.Serve(console.Config{})
	link := root + linkTo(t, await(t, root+"?queue="+r.Queue, "in the table", "2 messages"), "replay")
	submit(t, link, formOf(await(t, link, "Replay 2 messages?")))
	r.Await(delivery.Handled, 2)
	await(t, root+"?queue="+r.Queue, "Nothing is parked")
}
