package deadletter_test

import (
	"bytes"
	"strings"
	"testing"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/wire"
)

func TestExportImportAndReplayKeepTheMessageItself(t *testing.T) {
	y := newYard(t)
	large := exotic()
	large.Body, large.Priority = bytes.Repeat([]byte{0xfe}, 1<<20), 0
	y.publish(y.dlq, y.parked(exotic(), "billing", "odd"), y.parked(large, "billing", "large"))
	before := ids(list(t, y.source(), everything))
	var file bytes.Buffer
	_, err := y.source().Export(t.Context(), &file, everything, nil)
	require.NoError(t, err)
	_, err = y.ch.QueueDelete(y.dlq, false, false, false)
	require.NoError(t, err)

	progress, err := y.source().Import(t.Context(), bytes.NewReader(file.Bytes()), deadletter.ImportOptions{})
	require.NoError(t, err)
	assert.Equal(t, 2, progress.Done)
	assert.ElementsMatch(t, before, ids(list(t, y.source(), everything)))

	_, err = y.source().Replay(t.Context(), deadletter.Filter{Error: "odd"}, deadletter.ReplayOptions{})
	require.NoError(t, err)
	back := wire.Original(testenv.Take(t, y.url, y.queue), y.queue)
	assert.Equal(t, wire.Publishing(exotic()), wire.Publishing(back))
	assert.Equal(t, []string{"shop", "order.placed"}, []string{back.Exchange, back.RoutingKey})
}

func TestABadLineIsNamedBeforeAnythingIsSent(t *testing.T) {
	y := newYard(t)
	good := strings.Repeat(`{"version":1,"body":"a"}`+"\n", 1500)
	_, err := y.source().Import(t.Context(), strings.NewReader(good+`{"version":1,"body":"","headers":{"`+strings.Repeat("k", 256)+`":""}}`), deadletter.ImportOptions{})
	assert.ErrorContains(t, err, "line 1501: header")
	assert.Zero(t, testenv.Depth(t, y.url, y.dlq))
}

func testBodyPastTheLimit(t *testing.T, broker *testenv.RabbitMQ) {
	y := newYardOn(t, broker.URL())
	file := func(size int) *strings.Reader {
		good := strings.Repeat(`{"version":1,"body":"a"}`+"\n", 1500)
		return strings.NewReader(good + `{"version":1,"body":"` + strings.Repeat("b", size) + "\"}\n" + good)
	}
	for _, dryRun := range []bool{true, false} {
		_, err := y.source().Import(t.Context(), file(maxMessageSize+1), deadletter.ImportOptions{DryRun: dryRun})
		assert.ErrorContains(t, err, "line 1501: its body of 100001 bytes")
		assert.Zero(t, testenv.Depth(t, y.url, y.dlq))
	}
	_, err := y.source().Import(t.Context(), file(maxMessageSize), deadletter.ImportOptions{})
	require.NoError(t, err)
	y.awaitDepth(y.dlq, 3001)
}

func TestAnImportThatFillsItsQueueNamesTheFirstLineRefused(t *testing.T) {
	y := newYard(t)
	small := y.queue + ".small"
	y.declare(small, amqp091.Table{"x-max-length": int32(2), "x-overflow": "reject-publish"})
	file := strings.NewReader(strings.Repeat(`{"version":1,"body":"a"}`+"\n\n", 5))
	progress, err := y.open(deadletter.Config{}).Foreign(small).Import(t.Context(), file, deadletter.ImportOptions{})
	assert.ErrorContains(t, err, "line 5: ")
	assert.Equal(t, 2, progress.Done)
}
