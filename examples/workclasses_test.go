package examples

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestWorkClasses(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	runWorkClasses(t, []string{"AMQP_URL=" + url})

	first, second := testenv.Take(t, url, "orders.dlq"), testenv.Take(t, url, "orders.dlq")
	assert.ElementsMatch(t, []string{"unlucky order", "invalid order"}, []string{string(first.Body), string(second.Body)})
	assert.Zero(t, testenv.Depth(t, url, "images.dlq"))
}

func TestWorkClassesWithATable(t *testing.T) {
	t.Parallel()
	url, postgresURL := testenv.AMQPURL(t), testenv.PostgresURL(t)
	runWorkClasses(t, []string{"AMQP_URL=" + url, "POSTGRES_URL=" + postgresURL}, "-table")

	conn, err := pgx.Connect(t.Context(), postgresURL)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	type letter struct {
		Queue, Body, Reason string
		Retries             int
	}
	rows, _ := conn.Query(t.Context(), "SELECT queue, encode(body, 'escape'), reason, retries FROM millpond_dead_letters")
	letters, err := pgx.CollectRows(rows, pgx.RowToStructByPos[letter])
	require.NoError(t, err)
	assert.ElementsMatch(t, []letter{{"orders", "unlucky order", "timed out", 3}, {"orders", "invalid order", "malformed", 0}}, letters)
	assert.Zero(t, testenv.Depth(t, url, "orders.dlq"))
}

// runWorkClasses checks all that does not depend on where failed orders are kept.
func runWorkClasses(t *testing.T, env []string, args ...string) {
	p := start(t, env, "workclasses", append(args, "-speed=72000")...)
	p.await(2, "reporting")
	p.await(2, "dropping")
	p.interrupt()

	assertSchedule(t, p.logged("working", "unlucky order"), 10*time.Millisecond, 1, 2, 4)
	assertSchedule(t, p.logged("working", "unlucky image"), time.Hour/72000, 1, 2, 4, 8, 16)
	for _, item := range []string{"good order", "good image", "invalid order", "invalid image"} {
		assert.Len(t, p.logged("working", item), 1, item)
	}
	assert.ElementsMatch(t, []string{"unlucky order", "invalid order"}, items(p.logged("reporting")))
	assert.ElementsMatch(t, []string{"unlucky image", "invalid image"}, items(p.logged("dropping")))

	alarming := p.where(func(l line) bool { return l.Level != "INFO" && l.Msg != "reporting" })
	assert.Len(t, alarming, 2)
	for _, l := range alarming {
		assert.Equal(t, "orders", l.Handler, l.Msg)
	}
}
