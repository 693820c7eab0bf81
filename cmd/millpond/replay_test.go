package main

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

// declared returns a shell on a vhost that has these classic queues.
func declared(t *testing.T, queues ...string) (sh shell, url string) {
	url = testenv.AMQPURL(t)
	ch := testenv.Channel(t, url)
	for _, queue := range queues {
		_, err := ch.QueueDeclare(queue, true, false, false, false, nil)
		require.NoError(t, err)
	}
	return shell{t: t, flags: []string{"--url", url}}, url
}

func TestAReplayShowsItsDestinationsBeforeItAsks(t *testing.T) {
	t.Parallel()
	work := testenv.Name(t)
	parking := work + ".parking"
	sh, url := declared(t, work, parking)
	death := func(queue, reason string) string {
		return `{"table":{"queue":"` + queue + `","reason":"` + reason + `","count":{"int64":"1"},"time":{"timestamp":"9"},"exchange":"","routing-keys":["k"]}}`
	}
	expired := `{"version":1,"body":"","headers":{"x-death":[` + death("wait", "expired")
	sh.stdin = expired + "]}}\n" + expired + "," + death(work, "rejected") + "]}}"
	sh.expect(0, "dlq", "import", parking, "--foreign")

	sh.person = func() string { return "y" }
	assert.Regexp(t, `^1 message to queue "`+work+`"\n1 message cannot be replayed without --to.*\nReplay 1 message .* 1 message replayed`,
		sh.expect(exitFailed, "dlq", "replay", parking, "--foreign", "--all"))
	out := sh.expect(exitFailed, "dlq", "replay", parking, "--foreign", "--all")
	assert.Contains(t, out, "without --to")
	assert.NotContains(t, out, "[y/N]")
	assert.Contains(t, sh.expect(0, "dlq", "replay", parking, "--foreign", "--all", "--to", work), `1 message to queue "`+work)
	assert.Equal(t, 2, testenv.Depth(t, url, work))
}

func TestAnOutputIsShownWithItsDestination(t *testing.T) {
	t.Parallel()
	queue := testenv.Name(t)
	sh, url := declared(t, queue)
	sh.stdin = `{"version":2,"properties":{"message_id":"m1"},"body":"","headers":{"millpond-output":"true","millpond-queue":"` + queue +
		`","millpond-parked":"2020-01-01T00:00:00.000Z","reason_poisoned":"NO_ROUTE","millpond-exchange":"amq.direct","millpond-routing-key":"paid\u001b"}}`
	sh.expect(0, "dlq", "import", queue)
	const to = `exchange "amq.direct" with key "paid\x1b"`
	assert.Contains(t, sh.expect(0, "dlq", "list", queue), "output to "+to+": NO_ROUTE")
	assert.Contains(t, sh.expect(0, "dlq", "show", queue, "m1"), "its handler succeeded; a replay sends it to "+to)
	assert.Contains(t, sh.expect(0, "dlq", "replay", queue, "--all", "--dry-run"), "1 message to "+to)
	assert.Contains(t, sh.expect(exitFailed, "dlq", "replay", queue, "--all", "--yes"), "no queue is bound")
	assert.Zero(t, testenv.Depth(t, url, queue))
}

func TestAPipedImportRefusesABadLineWithoutWaitingForTheRest(t *testing.T) {
	t.Parallel()
	_, url := declared(t)
	rest, pipe := io.Pipe()
	defer pipe.Close()
	var out bytes.Buffer
	a := &app{stdin: io.MultiReader(strings.NewReader("not JSON\n"), rest), stdout: &out, stderr: &out}
	assert.Equal(t, exitFailed, a.run(t.Context(), []string{"dlq", "import", "orders", "--url", url}))
	assert.Contains(t, out.String(), "line 1: ")
}
