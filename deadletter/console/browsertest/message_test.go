package browsertest

import (
	"bytes"
	"compress/gzip"
	"testing"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/deadletter/console/internal/scene"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

func TestEditAMessageAndReplayIt(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "orders")
	const original, mended = "\n{\n\"quantity\": \"2\"\n}", "\n{\n\"quantity\": 2\n}"
	s.Park("orders", 1, func(int) scene.Parked {
		return scene.Parked{UUID: "order-1", Reason: "boom", Body: original, Headers: amqp091.Table{"schema": int32(3), "stale": "x", "note": "two\nlines"}}
	})
	w := open(t, s.Serve(console.Config{})+"?queue=orders")
	w.follow("#messages tbody a")
	w.follow("#to-edit")
	w.follow("#send")
	w.await("#edit-error", "nothing was changed")
	assert.Contains(t, evaluate[string](w, `fetch(document.querySelector("[href$='view=export']").href).then(r => r.text())`), `"uuid":"order-1"`)

	w.fill("[name=body]", "{oops")
	w.fill("[aria-label=schema]", "four")
	w.click("[aria-label='Remove stale']")
	w.follow("#send")
	w.await("#edit-error", "the new body is not", `header "schema" keeps its type`)
	assert.Equal(t, "{oops", evaluate[string](w, `document.querySelector("[name=body]").value`))
	w.inspect("edit")

	w.fill("[name=body]", mended)
	w.fill("[aria-label=schema]", "4")
	w.submitTwice("edit", "#send")
	w.await("#operation", "Edited and replayed 1 message", "order-1", "nothing new was started")
	sent := testenv.Take(t, s.URL, "orders")
	assert.Equal(t, mended, string(sent.Body))
	assert.Equal(t, int32(4), sent.Headers["schema"])
	assert.Equal(t, "two\nlines", sent.Headers["note"])
	assert.NotContains(t, sent.Headers, "stale")
	s.AwaitDepth("orders.dlq", 0)
	s.AwaitDepth("orders", 0)
}

func TestReadAndReplayAnotherFrameworksCompressedDeadLetter(t *testing.T) {
	t.Parallel()
	s := scene.New(t)
	s.Declare(topology.Queue{Name: "billing"})
	s.Declare(topology.Queue{Name: "error"})
	var body bytes.Buffer
	packer := gzip.NewWriter(&body)
	_, err := packer.Write([]byte(`{"invoice":7}`))
	require.NoError(t, err)
	require.NoError(t, packer.Close())
	s.Fill("error", 1, func(int) amqp091.Publishing {
		return amqp091.Publishing{Body: body.Bytes(), Headers: amqp091.Table{
			"NServiceBus.FailedQ": "billing", "NServiceBus.ExceptionInfo.Message": "no such customer",
		}}
	})
	s.Connect(deadletter.Config{URL: s.URL})

	w := open(t, s.Serve(console.Config{Foreign: []string{"error"}}))
	w.await("#foreign tbody", "error", "1")
	w.follow("#foreign a")
	w.await("#causes", "no such customer")
	w.follow("#messages tbody a")
	w.await("#message", "JSON in gzip", `"invoice": 7`)
	w.follow("#message .solid")
	w.await("#destinations", `1 to queue "billing"`)
	w.follow("#confirm button")
	assert.Equal(t, body.Bytes(), testenv.Take(t, s.URL, "billing").Body)
}
