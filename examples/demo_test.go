package examples

import (
	"net/url"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestDemoInMemory(t *testing.T) {
	t.Parallel()
	assertDemo(t, start(t, nil, "demo"), "runs on millpondtest")
}

func TestDemoSharesABrokerAndLeavesNoQueue(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	env := []string{"AMQP_URL=" + url}
	for _, demo := range []*program{start(t, env, "demo"), start(t, env, "demo")} {
		assertDemo(t, demo, "runs on the RabbitMQ")
		queue := regexp.MustCompile(`demo-\w+`).FindString(demo.text())
		for _, suffix := range []string{"", ".dlq", ".retry.1s", ".retry.2s", ".suspects", ".suspects.crashes"} {
			assert.Equal(t, -1, testenv.Depth(t, url, queue+suffix), queue+suffix)
		}
	}
}

func TestDemoFailsOnABrokerThatRefusesIt(t *testing.T) {
	t.Parallel()
	wrong, err := url.Parse(testenv.AMQPURL(t))
	require.NoError(t, err)
	wrong.Path = "/" + testenv.Name(t)
	assert.Equal(t, 1, start(t, []string{"AMQP_URL=" + wrong.String()}, "demo").awaitExit())
}

func assertDemo(t *testing.T, demo *program, mode string) {
	t.Helper()
	require.Zero(t, demo.awaitExit())
	for _, want := range []string{
		mode, "order-1  handled on call 3", "order-2  skipped: a duplicate", "order-3  parked after 2 retries", "reason   card declined",
	} {
		assert.Contains(t, demo.text(), want)
	}
}
