package deadletter_test

import (
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/topology"
)

func TestStatus(t *testing.T) {
	y := newYard(t)
	var scheme topology.Scheme
	const odd = 77 * time.Minute
	for _, tier := range []topology.Queue{
		scheme.Tier(y.queue, time.Hour, 0), scheme.Tier(y.queue, odd, 0), scheme.Tier(y.queue, odd, 9),
		scheme.Tier("gone", time.Millisecond, 0), layout.Of(scheme).Siblings(time.Hour, 0)[0],
	} {
		y.declare(tier.Name, tier.Arguments)
		y.publish(tier.Name, amqp091.Publishing{})
	}
	y.publish(y.queue, amqp091.Publishing{})
	y.park(2)

	t.Run("AMQP alone", func(t *testing.T) {
		_, err := y.open(deadletter.Config{}).Status(t.Context())
		assert.ErrorIs(t, err, deadletter.ErrNoManagement)
		status, err := y.open(deadletter.Config{Delays: []time.Duration{odd}}).Status(t.Context(), y.queue, "absent")
		require.NoError(t, err)
		q := status.Queues[0]
		assert.Equal(t, []int{1, 2, 2}, []int{q.Messages, q.Waiting(), q.Parked()})
		assert.True(t, status.Partial)
		assert.False(t, status.Queues[1].Exists)
	})
	t.Run("management", func(t *testing.T) {
		client := y.managed()
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			status, err := client.Status(y.t.Context())
			require.NoError(t, err)
			require.Len(t, status.Queues, 2)
			gone, q := status.Queues[0], status.Queues[1]
			assert.Equal(t, []any{"gone", false, 1}, []any{gone.Name, gone.Exists, gone.HeldBack()})
			assert.Equal(t, []int{1, 3, 2}, []int{q.Messages, q.Waiting(), q.Parked()})
			assert.Equal(t, []deadletter.Depth{{Name: "millpond.delay.1h", Exists: true, Messages: 1}}, status.Ladder)
		}, testpond.Patience, 20*testpond.Tick)
	})
}

func TestNoErrorHoldsAPassword(t *testing.T) {
	y := newYard(t)
	for _, url := range []string{"http://u:hunter2/x@host", "u:hunter2@host", "http://u:hunter2%zz@host"} {
		_, err := deadletter.Open(deadletter.Config{URL: y.url, ManagementURL: url})
		require.Error(t, err)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	_, host, _ := strings.Cut(testenv.ManagementURL(t), "@")
	_, err := y.open(deadletter.Config{ManagementURL: "http://nobody:hunter2@" + host}).Status(t.Context())
	require.ErrorContains(t, err, "401")
	assert.NotContains(t, err.Error(), "hunter2")
}
