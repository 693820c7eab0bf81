package topology_test

import (
	"encoding/json"
	"net/http"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

func TestTheBrokerImportsTheDefinitions(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	conn, err := amqp091.Dial(url)
	require.NoError(t, err)
	defer conn.Close()
	var scheme topology.Scheme
	route, err := layout.Of(scheme).Route(110*time.Millisecond, 0, topology.Destination{RoutingKey: "orders"})
	require.NoError(t, err)
	plan := topology.Join(scheme.Plan("orders", []time.Duration{layout.MaxDelay}), layout.Of(scheme).Spine(),
		topology.Plan{Queues: append(route.Queues, topology.Queue{Name: "orders"})})

	definitions, err := plan.Definitions(testenv.VHost(url))
	require.NoError(t, err)
	testenv.Management(t, http.MethodPost, "definitions", json.RawMessage(definitions), nil)

	require.NoError(t, topology.Verify(conn, plan))
	require.NoError(t, testenv.Channel(t, url).Publish(route.Exchange, "orders", false, false, amqp091.Publishing{Headers: route.Headers, Body: []byte("due")}))
	assert.Equal(t, "due", string(testenv.Take(t, url, "orders").Body), "the bindings work")
}

func TestMermaidKeepsNamesAsText(t *testing.T) {
	var scheme topology.Scheme
	const queue = `a"<b`
	plan := topology.Plan{Queues: []topology.Queue{scheme.Tier(queue, 5*time.Minute, 0), scheme.DLQ(queue)}}
	assert.Equal(t, `flowchart LR
  n0["a#34;#60;b.retry.5m"]
  n1["a#34;#60;b"]
  n1 -.->|retry| n0
  n0 -->|after 5m| n1
  n2["a#34;#60;b.dlq"]
  n1 -.->|given up| n2
`, layout.Of(scheme).Mermaid(plan, queue))
}
