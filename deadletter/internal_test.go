package deadletter

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func openOn(t *testing.T, url string) *Client {
	client, err := Open(Config{URL: url})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	return client
}

// classicQueue declares a queue that holds these bodies.
func classicQueue(t *testing.T, url, name string, bodies ...[]byte) {
	ch := testenv.Channel(t, url)
	require.NoError(t, ch.Confirm(false))
	_, err := ch.QueueDeclare(name, true, false, false, false, nil)
	require.NoError(t, err)
	for _, body := range bodies {
		confirm, err := ch.PublishWithDeferredConfirm("", name, false, false, amqp091.Publishing{Body: body})
		require.NoError(t, err)
		require.True(t, confirm.Wait())
	}
}

func TestOfTwoReadersThatFoundTheQueueFreeTheSecondIsTold(t *testing.T) {
	t.Parallel()
	url, queue := testenv.AMQPURL(t), testenv.Name(t)
	classicQueue(t, url, queue, nil, nil)
	var snapshots []snapshot
	for range 2 {
		l, end, err := openOn(t, url).Foreign(queue).begin(t.Context())
		require.NoError(t, err)
		defer end()
		snapshots = append(snapshots, l)
	}
	for _, l := range snapshots {
		require.NoError(t, l.take(&batch{maxBytes: pageBytes}, 1))
	}
	assert.NoError(t, snapshots[0].verdict(2))
	assert.ErrorIs(t, snapshots[1].verdict(2), ErrPartial)
}

func TestLargeBodiesAfterSmallOnesComeWholeInBoundedPages(t *testing.T) {
	t.Parallel()
	url, queue := testenv.AMQPURL(t), testenv.Name(t)
	const large = 1000
	bodies := make([][]byte, 60)
	for i := range bodies {
		bodies[i] = bytes.Repeat([]byte{byte(i)}, 1+min(i/12, 1)*(large-1))
	}
	classicQueue(t, url, queue, bodies...)
	var got [][]byte
	visit := func(page []amqp091.Delivery, _ int) (seen int, remove []int, _ error) {
		size := 0
		for i, d := range page {
			got, remove, size = append(got, d.Body), append(remove, i), size+len(d.Body)
		}
		assert.Less(t, size, 4*large)
		return len(page), remove, nil
	}
	require.NoError(t, openOn(t, url).Foreign(queue).scanQueue(t.Context(), Scan{MaxPage: maxPage, MaxBytes: 3 * large, Visit: visit}))
	assert.Equal(t, bodies, got)
	assert.Zero(t, testenv.Depth(t, url, queue))
}

func TestABatchKeepsOnlyAPageOfBodiesInMemory(t *testing.T) {
	b := &batch{maxBytes: 30}
	defer b.close()
	for range 100 {
		b.add(amqp091.Delivery{Body: make([]byte, 10)})
	}
	for b.len() > 0 {
		page, err := b.page()
		require.NoError(t, err)
		inMemory := 0
		for _, d := range b.messages {
			inMemory += len(d.Body)
		}
		require.LessOrEqual(t, inMemory, 30)
		b.drop(len(page))
	}
}

func TestAMissingNameIsTriedEverMoreRarely(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := missingQueues{names: map[string]absence{}}
		var tries []int
		for second := range 1200 {
			if !m.recent("q") {
				m.note("q", false)
				tries = append(tries, second)
			}
			time.Sleep(time.Second)
		}
		assert.Equal(t, []int{0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 812, 1112}, tries)
	})
}

func TestStatusSkipsRecentMissesButNotTheWorkQueueOrItsDLQ(t *testing.T) {
	t.Parallel()
	url, queue := testenv.AMQPURL(t), testenv.Name(t)
	client := openOn(t, url)
	status := func() QueueStatus {
		status, err := client.Status(t.Context(), queue)
		require.NoError(t, err)
		return status.Queues[0]
	}
	status()
	for name, known := range client.missingQueues.names {
		client.missingQueues.names[name] = absence{known.first.Add(-time.Hour), known.last}
	}
	for _, suffix := range []string{"", ".dlq", ".retry.5m"} {
		classicQueue(t, url, queue+suffix)
	}
	q := status()
	assert.True(t, q.Exists && q.DLQ.Exists)
	assert.Empty(t, q.Tiers)

	client.missingQueues.names[queue+".retry.5m"] = absence{last: time.Now().Add(-maxAbsenceAge)}
	assert.Len(t, status().Tiers, 1)
}

func TestANewcomerIsToldWhateverItsPriority(t *testing.T) {
	began := time.Now()
	for _, at := range []time.Time{began.Add(-time.Second), began.Add(time.Second)} {
		text := at.Format(time.RFC3339Nano)
		for _, headers := range []amqp091.Table{
			{headerRenewed: text}, {"millpond-parked": text}, {"millpond-replayed": text}, {"x-death": []any{amqp091.Table{"time": at}}},
		} {
			for _, priority := range []uint8{0, 9} {
				assert.Equal(t, at.After(began), overtook(&amqp091.Delivery{Priority: priority, Headers: headers}, began), "%d %v", priority, headers)
			}
		}
	}
}
