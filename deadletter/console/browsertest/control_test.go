package browsertest

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/deadletter/console/internal/scene"
)

func TestWakeParkAndDeleteWaitingMessages(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "emails")
	s.Wait("emails", 9, func(i int) string { return []string{"connection refused", "connection refused", "mailbox full"}[i%3] })
	w := open(t, s.Serve(console.Config{})+"?queue=emails")
	w.follow("#tabs [href*=waiting]")
	w.await("#messages", "1–9 of 9", "in 59m")
	w.inspect("waiting")

	w.follow("#causes tbody .button.good")
	w.await("#confirm", "Wake 6 waiting messages?", "connection refused")
	w.follow("#confirm button")
	w.await("h1", "Woke 6 waiting messages")
	s.AwaitDepth("emails", 6)

	w.follow("#back")
	w.follow("#causes header .tag")
	w.follow("#messages tbody a")
	w.await("#message", "Why it waits", "mailbox full")
	w.follow("#message .button.bad")
	w.follow("#confirm button")
	w.await("h1", "Deleted 1 waiting message")

	w.follow("#back")
	w.follow("#causes header .button.wait")
	w.follow("#confirm button")
	w.await("h1", "Parked 2 waiting messages")
	w.follow("#back")
	w.await("#causes", "Nothing is waiting")
	w.follow("#flow .parked")
	w.await("#causes", "2 messages", "mailbox full")
	s.AwaitDepth("emails", 6)
}

func TestPauseDoesNotWaitForAReplay(t *testing.T) {
	t.Parallel()
	s := orders(t, 200)
	paused := func() bool {
		status, err := s.Client.Status(t.Context(), "orders")
		require.NoError(t, err)
		return status.Queues[0].Paused
	}
	w := open(t, s.Serve(console.Config{})+"?queue=orders&view=replay")
	replaySlowly(w, "2")
	w.follow("#back")
	w.follow("#title .button")
	w.await("h1", "Pause orders?")
	w.follow("#confirm button")
	w.await("h1", "Paused the queue")
	w.await("#to-operations", "1 running")
	assert.True(t, paused())

	w.follow(".brand")
	w.await("#queues", "Paused")
	assert.NotContains(t, w.texts("#queues")[0], "No consumer")
	w.follow("#queues a")
	w.await("#title", "Paused", "Resume")
	w.inspect("paused")
	w.follow("#title .button")
	w.follow("#confirm button")
	w.await("h1", "Resumed the queue")
	assert.False(t, paused())
}
