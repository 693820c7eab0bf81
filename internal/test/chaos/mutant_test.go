package chaos

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

// patch is a fault for a build of the product.
type patch struct{ file, old, new string }

var (
	// skipConfirm lets a delivery be acked while its copy is still on the way.
	skipConfirm = patch{
		"../../../rabbitmq/copier.go",
		"return h.queue.client.store(ctx, p)[0]",
		"go h.queue.client.store(context.WithoutCancel(ctx), p); return nil",
	}
	// ignoreTickets still runs a key's calls one at a time, but starts any that finds its key idle.
	ignoreTickets = patch{
		"../../scheduler/sequencer.go",
		`k.current == nil && k.book == nil && h.Record.Ticket == ""`,
		"k.current == nil",
	}
)

func TestLedgerCatchesAnAckBeforeTheConfirm(t *testing.T) {
	t.Parallel()
	suffer := func(t *testing.T, buildFlags ...string) (*run, string) {
		url := testenv.AMQPURL(t)
		r := newRun(t, plan{
			binary:   buildWorker(t, buildFlags...),
			amqpURLs: []string{url}, redisURL: testenv.RedisURL(t), postgresURL: testenv.PostgresURL(t),
			queueTypes: []string{"classic"}, workerCount: 1, jobs: 400, rate: 200,
		})
		r.suffer(refuseCopies(url))
		return r, url
	}
	t.Run("the real build", func(t *testing.T) {
		r, url := suffer(t)
		r.assertPromisesKept(r.audit(url, patience))
	})
	t.Run("the patched build", func(t *testing.T) {
		r, url := suffer(t, "-overlay", skipConfirm.overlay(t))
		require.NotEmpty(t, r.audit(url, 3*lull).Lost)
	})
}

// TestChaos runs the real build on the same lane.
func TestLedgerCatchesABuildThatIgnoresTickets(t *testing.T) {
	t.Parallel()
	r := newRun(t, plan{
		binary:   buildWorker(t, "-overlay", ignoreTickets.overlay(t)),
		amqpURLs: []string{testenv.AMQPURL(t)}, redisURL: testenv.RedisURL(t), postgresURL: testenv.PostgresURL(t),
		queueTypes: []string{"classic"}, orderedLanes: ordered("classic")[:1], workerCount: 1, rate: 100,
	})
	r.startProducer()
	require.Eventually(t, func() bool { return len(r.ledger.Summary().OutOfOrder) > 0 }, patience, poll)
	t.Log(r.ledger.KeyHistory(r.ledger.Summary().OutOfOrder[0]))
}

// refuseCopies makes the tiers nack for a while, which only a wait for the confirm can notice.
func refuseCopies(amqpURL string) fault {
	return fault{"tiers that are full", func(r *run) {
		path := "/api/policies/" + testenv.VHost(amqpURL) + "/full"
		testenv.Management(r.t, http.MethodPut, path, map[string]any{
			"pattern": `\.retry\.`, "apply-to": "queues", "definition": map[string]int{"max-length": 0},
		}, nil)
		r.awaitConfirmed(r.ledger.Progress().Confirmed + 2*r.rate)
		testenv.Management(r.t, http.MethodDelete, path, nil, nil)
	}}
}

func (r *run) awaitConfirmed(n int) {
	require.Eventually(r.t, func() bool { return r.ledger.Progress().Confirmed >= n }, patience, 100*time.Millisecond)
}

// overlay returns a file for `go build -overlay`, so that the product needs no switch.
func (p patch) overlay(t *testing.T) string {
	original, err := filepath.Abs(p.file)
	require.NoError(t, err)
	source, err := os.ReadFile(original)
	require.NoError(t, err)
	require.Equal(t, 1, strings.Count(string(source), p.old), "the patch no longer applies to %s", original)

	dir := t.TempDir()
	patched, overlay := filepath.Join(dir, "patched.go"), filepath.Join(dir, "overlay.json")
	require.NoError(t, os.WriteFile(patched, []byte(strings.Replace(string(source), p.old, p.new, 1)), 0o600))
	replacements, err := json.Marshal(map[string]map[string]string{"Replace": {original: patched}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(overlay, replacements, 0o600))
	return overlay
}
