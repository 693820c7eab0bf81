package examples

import (
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestUploads(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	_, err := testenv.Channel(t, url).QueueDeclare("uploads", true, false, false, false, amqp091.Table{"x-max-priority": 20})
	require.NoError(t, err)

	p := start(t, []string{"AMQP_URL=" + url}, "uploads", "-speed=6000")
	p.await(5, "uploading", "corrupt.zip")
	parked := testenv.Take(t, url, "uploads.dlq")
	p.await(3, "uploading", "contract.pdf")
	p.await(1, "uploading", "notes.txt")
	p.interrupt()

	const minute = time.Minute / 6000
	assertSchedule(t, p.logged("uploading", "corrupt.zip"), minute, 5, 10, 15, 20)
	assertSchedule(t, p.logged("uploading", "contract.pdf"), minute, 5, 10)
	assertSchedule(t, p.logged("uploading", "notes.txt"), minute)
	firstCalls := p.where(func(l line) bool { return l.Msg == "uploading" && l.Retry == 0 })
	assert.Equal(t, []string{"contract.pdf", "corrupt.zip", "notes.txt"}, items(firstCalls))

	priorities := map[string]int{"contract.pdf": 20, "corrupt.zip": 5, "notes.txt": 1}
	for _, call := range p.logged("uploading") {
		assert.Equal(t, priorities[call.Item], call.Priority, "%s, retry %d", call.Item, call.Retry)
	}
	assert.Equal(t, "corrupt.zip", string(parked.Body))
	assert.EqualValues(t, 5, parked.Priority)
	assert.Zero(t, testenv.Depth(t, url, "uploads.dlq"))
}
