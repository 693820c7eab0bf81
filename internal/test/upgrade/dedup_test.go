package upgrade

import (
	"testing"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

// byContent is the changelog's step for keeping the first release's default key.
const byContent = "-key=content"

func TestStoredKeysStillMatchUnderByContent(t *testing.T) {
	for _, store := range []string{"redis", "postgres", "inbox"} {
		t.Run(store, func(t *testing.T) {
			d := newDeployment(t)
			uncorrelated, resent := order("b"), order("a")
			uncorrelated.CorrelationId = ""
			resent.Headers[amqp.DefaultMessageUUIDHeaderKey] = "a again"
			stamped := order("c")
			stamped.Headers["millpond-cause"] = "digest.0"
			old := d.start(first, "-store="+store)
			d.send(order("a"), uncorrelated, stamped)
			old.await("handled", 3)
			old.stop()

			current := d.start(today, "-store="+store, byContent)
			d.send(resent, uncorrelated, stamped, order("d"))
			current.await("handled", 1)
			assert.ElementsMatch(t, []string{"a again", "b", "c"}, uuids(current.await("duplicate", 3)))
			assert.Equal(t, []string{"d"}, uuids(current.seen("call")))
		})
	}
}

// The key of an output has its origin stamp, so both releases must stamp it alike.
func TestTheOutputOfARerunMatchesTheFirstReleasesUnderByContent(t *testing.T) {
	d := newDeployment(t)
	old := d.start(first, "-queue=receipts", "-store=redis")
	oldUpstream := d.start(first, "-outputs=receipts", "-store=postgres")
	d.send(order("a"))
	old.await("handled", 1)
	oldUpstream.stop()
	old.stop()
	d.query("DELETE FROM millpond_dedup") // as if it had crashed before the commit

	current := d.start(today, "-queue=receipts", "-store=redis", byContent)
	d.start(today, "-outputs=receipts", "-store=postgres", byContent)
	d.send(order("a"))
	current.await("duplicate", 1)
	assert.Empty(t, current.seen("call"))
}

func TestTheInboxSendsTheOutputsThatWereLeftUnsent(t *testing.T) {
	d := newDeployment(t)
	const unsent = "SELECT key FROM millpond_inbox WHERE outputs IS NOT NULL"
	flags := []string{"-store=inbox", "-outputs=receipts", "-backoff=2s"}
	old := d.start(first, append(flags, "-pause-after=1")...)
	d.send(order("a"))
	old.await("retried", 1) // there is no queue for its output
	old.stop()
	require.Len(t, d.query(unsent), 1)

	_, err := d.ch.QueueDeclare("receipts", true, false, false, false, nil)
	require.NoError(t, err)
	current := d.start(today, append(flags, byContent)...)
	output := testenv.Take(t, d.url, "receipts")
	require.Eventually(t, func() bool { return len(d.query(unsent)) == 0 }, testpond.Patience, testpond.Tick, "the row is cleared")
	current.stop()

	assert.Equal(t, order("a").Body, output.Body)
	assert.Equal(t, old.seen("output")[0].UUID, output.Headers[amqp.DefaultMessageUUIDHeaderKey])
	assert.Equal(t, "a", output.Headers[middleware.CorrelationIDMetadataKey])
	assert.NotEmpty(t, output.Headers["millpond-cause"])
	assert.Empty(t, current.seen("call"))
	assert.Equal(t, []string{"a"}, d.query("SELECT uuid FROM charges"))
	assert.Zero(t, testenv.Depth(t, d.url, "receipts"))
}
