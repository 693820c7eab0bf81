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

	"github.com/millpond-go/millpond/internal/testenv"
)

// The patch lets a delivery be acked while its copy is still on the way.
const (
	patchedFile  = "../../rabbitmq/copier.go"
	awaitConfirm = "return h.queue.client.store(ctx, p)[0]"
	skipConfirm  = "go h.queue.client.store(context.WithoutCancel(ctx), p); return nil"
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
		r, url := suffer(t, "-overlay", writeOverlay(t))
		require.NotEmpty(t, r.audit(url, 3*lull).Lost)
	})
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

// writeOverlay returns a file for `go build -overlay`, so that the product needs no switch.
func writeOverlay(t *testing.T) string {
	original, err := filepath.Abs(patchedFile)
	require.NoError(t, err)
	source, err := os.ReadFile(original)
	require.NoError(t, err)
	require.Equal(t, 1, strings.Count(string(source), awaitConfirm), "the patch no longer applies to %s", original)

	dir := t.TempDir()
	patched, overlay := filepath.Join(dir, "patched.go"), filepath.Join(dir, "overlay.json")
	require.NoError(t, os.WriteFile(patched, []byte(strings.Replace(string(source), awaitConfirm, skipConfirm, 1)), 0o600))
	replacements, err := json.Marshal(map[string]map[string]string{"Replace": {original: patched}})
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(overlay, replacements, 0o600))
	return overlay
}
