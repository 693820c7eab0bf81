package main

import (
	"encoding/json"
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestAnOutageFromWaitingToWoken(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(time.Hour), Jitter: 0.001}}})
	r.Queue = "mail 100%"
	r.Handle(4, func(msg *message.Message) error {
		if retry.Count(msg.Context()) == 0 {
			return errors.New(string(msg.Payload))
		}
		return nil
	})
	r.Send(r.Queue, "refused", "refused", "refused", "no such user\x1b[2J", "spam", "junk")
	r.Await(delivery.Retried, 6)
	sh := shell{t: t, flags: []string{"--url", r.URL, "--management-url", testenv.ManagementURL(t)}}
	waiting := func(code int, verb string, args ...string) string {
		t.Helper()
		out := sh.expect(code, append([]string{"waiting", verb, r.Queue}, args...)...)
		assert.NotContains(t, out, "\x1b")
		return out
	}

	assert.Contains(t, sh.expect(0, "status", r.Queue), "other:6")
	assert.Regexp(t, `FIRST DUE.*\n3 .* refused\n`, waiting(0, "summary"))
	assert.Contains(t, waiting(0, "list"), "no such user")
	var line struct {
		ID  string
		Due time.Time
	}
	require.NoError(t, json.Unmarshal([]byte(waiting(0, "list", "--error", "USER", "--json")), &line))
	assert.WithinDuration(t, time.Now().Add(time.Hour), line.Due, 5*time.Minute)
	assert.Regexp(t, `(?s)^Due .*, in .*Retries +1`, waiting(0, "show", line.ID))

	waiting(exitUsage, "purge", "--yes")
	waiting(exitUsage, "wake", "--handler", "handler", "--yes")
	waiting(exitNotFound, "wake", "absent")
	sh.expect(exitNotFound, "waiting", "list", "misspelt")
	assert.Contains(t, waiting(exitUsage, "wake"), "Wake 6 messages waiting for mail 100%? There is no terminal")
	assert.Equal(t, "3 messages would be woken.\n", waiting(0, "wake", "--error", "refused", "--dry-run"))
	assert.Equal(t, "1 message parked.\n", waiting(0, "park", line.ID, "--yes"))
	assert.JSONEq(t, `{"matched":1,"done":1}`, waiting(0, "purge", "--body-contains", "spam", "--yes", "--json"))
	assert.Contains(t, sh.expect(0, "dlq", "summary", r.Queue), "no such user")
	table := []string{"--postgres-url", testenv.PostgresURL(t)}
	pool, err := pgxpool.New(t.Context(), table[1])
	require.NoError(t, err)
	defer pool.Close()
	letters, err := pgtable.New(pool, pgtable.Config{})
	require.NoError(t, err)
	require.NoError(t, letters.CreateTable(t.Context()))
	waiting(0, "park", append(table, "--error", "junk", "--yes")...)
	assert.Contains(t, sh.expect(0, append([]string{"dlq", "list", r.Queue}, table...)...), "junk")

	sh.person = func() string { return "y" }
	assert.Contains(t, waiting(0, "wake"), "3 messages woken.")
	r.Await(delivery.Handled, 3)
	assert.Equal(t, "Nothing is waiting.\n", waiting(0, "wake"))
}
