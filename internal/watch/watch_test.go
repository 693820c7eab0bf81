package watch

import (
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/rig"
	"github.com/millpond-go/millpond/internal/testenv"
)

func TestBetweenSurveysOnlyKnownQueuesAreCounted(t *testing.T) {
	url := testenv.AMQPURL(t)
	ch := testenv.Channel(t, url)
	declare := func(name string) {
		_, err := ch.QueueDeclare(name, true, false, false, false, nil)
		require.NoError(t, err)
	}
	declare("q.retry.1m")
	client, err := deadletter.Open(deadletter.Config{URL: url})
	require.NoError(t, err)
	defer client.Close()
	w := &Watcher{Client: client, Queues: []string{"q"}, MaxSurveyGap: time.Hour, surveyGap: time.Hour}
	queue := func() deadletter.QueueStatus {
		status, err := w.Status(t.Context())
		require.NoError(t, err)
		return status.Queues[0]
	}
	require.Len(t, queue().Tiers, 1)

	declare("q.retry.5m")
	require.NoError(t, ch.Publish("", "q.retry.1m", false, false, amqp091.Publishing{}))
	require.Eventually(t, func() bool { return queue().Waiting() == 1 }, rig.Patience, rig.Tick)
	assert.Len(t, queue().Tiers, 1, "no name was guessed")

	_, err = ch.QueueDelete("q.retry.1m", false, false, false)
	require.NoError(t, err)
	tiers := queue().Tiers
	require.Len(t, tiers, 1)
	assert.Equal(t, 5*time.Minute, tiers[0].Delay, "a queue that is gone brings a survey")
}
