package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/internal/display"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

const parked = `{"version":1,"headers":{"reason_poisoned":"order 1 \u001b[2J\u009b\u202egone","handler_poisoned":"bill\u0007ing","k\u001b":"\r"},"properties":{"message_id":"m1"},"body":"\u001b]0;x\u0007"}
{"version":1,"headers":{"reason_poisoned":"timeout after 5s"},"properties":{"message_id":"m2"},"body":"{\"a\":1}"}
{"version":1,"headers":{"reason_poisoned":"timeout after 7s"},"properties":{"message_id":"m3"},"body":""}
`

type shell struct {
	t      *testing.T
	flags  []string
	stdin  string
	person person
}

// person answers a question, and may do things first.
type person func() string

func (p person) Read(into []byte) (int, error) { return copy(into, p()+"\n"), nil }

// expect runs a command line, checks its exit code, and returns all that it printed.
func (s shell) expect(code int, args ...string) string {
	s.t.Helper()
	var out bytes.Buffer
	a := &app{stdin: strings.NewReader(s.stdin), stdout: &out, stderr: &out}
	if s.person != nil {
		a.stdin, a.interactive = s.person, true
	}
	got := a.run(s.t.Context(), append(args, s.flags...))
	require.Equal(s.t, code, got, "millpond %q:\n%s", args, &out)
	return out.String()
}

func TestAnIncidentFromStatusToPurge(t *testing.T) {
	t.Parallel()
	url, queue := testenv.AMQPURL(t), testenv.Name(t)
	sh := shell{t: t, flags: []string{"--url", url}, stdin: parked}
	assert.Contains(t, sh.expect(exitNotFound, "status", queue), "missing")
	sh.expect(exitNotFound, "dlq", "list", queue)
	sh.expect(exitNotFound, "topology", "verify", queue, "--backoff", "5m")
	sh.expect(0, "topology", "apply", queue, "--backoff", "5m")
	sh.expect(0, "topology", "verify", queue, "--backoff", "5m")
	_, err := testenv.Channel(t, url).QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(t, err)

	assert.Equal(t, "3 messages imported.\n", sh.expect(0, "dlq", "import", queue))
	assert.Regexp(t, `3 +1s:0 10s:0 5m:0`, sh.expect(0, "status", queue))
	assert.Regexp(t, `\n2 .* timeout after #\n1 `, sh.expect(0, "dlq", "summary", queue))
	for _, args := range [][]string{{"list", queue}, {"list", queue, "--json"}, {"summary", queue}, {"summary", queue, "--json"}, {"show", queue, "m1"}} {
		out := sh.expect(0, append([]string{"dlq"}, args...)...)
		assert.Contains(t, out, "gone")
		assert.False(t, strings.ContainsAny(out, "\x1b\a\r\u009b\u202e"), "%q printed %q", args, out)
	}
	assert.Equal(t, `{"a":1}`, sh.expect(0, "dlq", "show", queue, "m2", "--body"))
	sh.expect(exitNotFound, "dlq", "show", queue, "m4")

	for _, args := range [][]string{{"list"}, {"export"}, {"purge", "--dry-run"}, {"replay", "--dry-run"}} {
		assert.Contains(t, sh.expect(exitNotFound, append([]string{"dlq", args[0], queue, "m1", "m4"}, args[1:]...)...), `no such message: ["m4"]`)
	}

	file := filepath.Join(t.TempDir(), "export.jsonl")
	sh.expect(0, "dlq", "export", queue, "-o", file)
	assert.Contains(t, sh.expect(exitFailed, "dlq", "export", queue, "-o", file), "exists")
	assert.Equal(t, "3 messages would be imported.\n", sh.expect(0, "dlq", "import", queue, file, "--dry-run"))

	sh.expect(exitUsage, "dlq", "purge", queue, "--yes")
	sh.expect(exitUsage, "dlq", "purge", queue, "--all", "--yes", "--error", "")
	assert.Contains(t, sh.expect(exitUsage, "dlq", "purge", queue, "--all"), "Purge 3 messages")
	assert.Equal(t, `2 messages to queue "`+queue+"\"\n2 messages would be replayed.\n", sh.expect(0, "dlq", "replay", queue, "--error", "timeout", "--dry-run"))
	assert.Equal(t, "2 messages replayed.\n", sh.expect(0, "dlq", "replay", queue, "--error", "timeout", "--yes"))
	assert.Contains(t, sh.expect(exitNotFound, "dlq", "purge", queue, "m1", "m2", "--yes"), "1 message purged.")
	assert.Equal(t, "Nothing is parked.\n", sh.expect(0, "dlq", "list", queue))
	assert.Equal(t, 2, testenv.Depth(t, url, queue))
}

func TestTheTableIsChosenByFlags(t *testing.T) {
	t.Parallel()
	url := testenv.PostgresURL(t)
	sh := shell{t: t, flags: []string{"--postgres-url", url, "--table", "Failed orders"}, stdin: parked}
	assert.Contains(t, sh.expect(exitFailed, "dlq", "list", "orders"), `table "Failed orders" does not exist`)

	pool, err := pgxpool.New(t.Context(), url)
	require.NoError(t, err)
	defer pool.Close()
	table, err := pgtable.New(pool, pgtable.Config{Table: "Failed orders"})
	require.NoError(t, err)
	require.NoError(t, table.CreateTable(t.Context()))
	sh.expect(0, "dlq", "import", "orders")
	assert.Equal(t, "2 messages purged.\n", sh.expect(0, "dlq", "purge", "orders", "--error", "timeout", "--yes"))
	assert.Contains(t, sh.expect(0, "dlq", "show", "orders", "m1"), "gone")
}

func TestExportCoversPrioritiesTheLadderAndExits(t *testing.T) {
	out := shell{t: t}.expect(0, "topology", "export", "orders", "--vhost", "shop", "--backoff", "5m", "--priority", "9", "--exit", "events:placed", "--allow-unroutable")
	assert.True(t, json.Valid([]byte(out)))
	for _, name := range []string{`"shop"`, `"orders.retry.5m.p9"`, `"millpond.delay.10ms.p9"`, `"millpond.delay.to-queue.orders"`, `"millpond.delay.to-exchange.events.`, `"millpond.delay.offer.events"`} {
		assert.Contains(t, out, name)
	}
}

func TestBadUsageIsNamedAndNoPasswordIsShown(t *testing.T) {
	t.Setenv("AMQP_URL", "amqp://user:hunter2/x@localhost")
	t.Setenv("RABBITMQ_MANAGEMENT_URL", "")
	sh := shell{t: t}
	for line, want := range map[string]string{
		"dlq lsit orders":                       "unknown command",
		"dlq show orders":                       "show QUEUE ID",
		"dlq list orders --since yesterday":     "how long ago",
		"dlq replay orders --all --rate 0":      "--rate is 0",
		"topology plan orders --backoff 5":      "not a delay",
		"topology plan orders --dlq-name dead":  "{queue} once",
		"topology export orders":                "malformed",
		"ui":                                    "--management-url",
		"amqp://user:hunter2@localhost":         "unknown command",
		"dlq list q --postgres-url :hunter2@%z": "malformed",
	} {
		out := sh.expect(exitUsage, strings.Fields(line)...)
		assert.Contains(t, out, want)
		assert.NotContains(t, out, "hunter2")
	}
	assert.NotContains(t, sh.expect(exitFailed, "status", "orders")+sh.expect(0, "--help"), "hunter2")
}

func TestAPurgeSparesWhatWasParkedWhileTheQuestionStood(t *testing.T) {
	t.Parallel()
	queue := testenv.Name(t)
	sh := shell{t: t, flags: []string{"--url", testenv.AMQPURL(t)}, stdin: parked}
	sh.expect(0, "dlq", "import", queue)
	other := sh
	sh.person = func() string {
		other.expect(0, "dlq", "purge", queue, "m1", "--yes")
		other.stdin = `{"version":1,"headers":{"millpond-parked":"` + time.Now().Format(time.RFC3339Nano) + `"},"body":"newcomer"}`
		other.expect(0, "dlq", "import", queue)
		return "y"
	}
	assert.Regexp(t, `Purge 3 messages .* 2 messages purged`, sh.expect(0, "dlq", "purge", queue, "--all"))
	assert.Contains(t, sh.expect(0, "dlq", "list", queue, "--json"), "newcomer")
}

func TestThePurgeExampleExportsAllThatItPurges(t *testing.T) {
	help := shell{t: t}.expect(0, "dlq", "purge", "--help")
	times := regexp.MustCompile(`export orders --until '(.+)' -o \S+ &&\s+millpond dlq purge orders --until '(.+)'`).FindStringSubmatch(help)
	require.NotNil(t, times, help)
	var exported, purged moment
	require.NoError(t, errors.Join(exported.Set(times[1]), purged.Set(times[2])))
	assert.Equal(t, exported, purged)
}

func TestAnEmptyFlagIsRefused(t *testing.T) {
	t.Setenv("AMQP_URL", "")
	for line, flags := range map[string]string{
		"dlq purge orders --all --yes": "postgres-url schema table dlq-name prefix management-url backoff cause",
		"topology export orders":       "vhost exit",
		"ui":                           "host listen",
	} {
		for flag := range strings.FieldsSeq(flags) {
			assert.Contains(t, shell{t: t}.expect(exitUsage, append(strings.Fields(line), "--"+flag, "")...), "--"+flag+" is empty")
		}
	}
}

func TestABodyOnATerminalStaysSmall(t *testing.T) {
	deep := strings.Repeat("[", 9000) + strings.Repeat("]", 9000)
	assert.True(t, readable(display.FormatBody([]byte(deep))) == deep, "not indented")
	assert.Equal(t, "{\n  \"a\": 1\n}", readable(display.FormatBody([]byte(`{"a":1}`))))
	for _, unit := range []string{"a", "\x00"} {
		shown := readable(display.FormatBody(bytes.Repeat([]byte(unit), 1<<20)))
		assert.Less(t, len(shown), 100<<10)
		assert.Contains(t, shown, "redirect --body")
	}
}
