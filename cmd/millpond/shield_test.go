package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/metrics"
)

// dashboards returns the console's overview and the depth metrics, as they are now.
func dashboards(t *testing.T, config deadletter.Config, queue string) (page, series string) {
	t.Helper()
	client, err := deadletter.Open(config)
	require.NoError(t, err)
	defer client.Close()
	ui, err := console.New(client, console.Config{Queues: []string{queue}})
	require.NoError(t, err)
	defer ui.Close()
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewDepths(client, metrics.DepthConfig{Queues: []string{queue}, Timeout: testpond.Patience}))
	get := func(handler http.Handler, query string) string {
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "http://localhost/"+query, nil))
		return response.Body.String()
	}
	series = get(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), "")
	require.Eventually(t, func() bool {
		page = get(ui, "") + get(ui, "?queue="+url.QueryEscape(queue))
		return strings.Contains(page, "Waiting to retry")
	}, testpond.Patience, testpond.Tick)
	return page, series
}

func TestThePrintedCommandMendsAHarmfulPolicy(t *testing.T) {
	t.Parallel()
	const queue = "-it's $(orders)"
	config := deadletter.Config{URL: testenv.AMQPURL(t), ManagementURL: testenv.ManagementURL(t)}
	run := func(code int, args ...string) string {
		return shell{t: t, stdin: parked}.expect(code, append([]string{"--url", config.URL, "--management-url", config.ManagementURL}, args...)...)
	}
	run(0, "topology", "apply", "--", queue)
	_, err := testenv.Channel(t, config.URL).QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(t, err)
	testenv.SetPolicy(t, config.URL, "<tidy>", "^-it", 0, testenv.Policy{"max-length": 100, "overflow": "drop-head", "message-ttl": 1})

	assert.NotContains(t, run(exitNotFound, "topology", "verify", "--", queue), "as planned")
	assert.Contains(t, run(exitNotFound, "status", "--json"), `"effects":["message-ttl=1 cuts delays short"`)
	page, series := dashboards(t, config, queue)
	assert.Contains(t, page, "policy &#34;&lt;tidy&gt;&#34; harms")
	assert.Contains(t, page, "millpond topology apply --shield-only")
	assert.Contains(t, series, `millpond_harmful_policies{queue="`+queue+`"} 1`)
	assert.Contains(t, series, `millpond_harmful_policies{queue="millpond"} 0`)

	_, command, _ := strings.Cut(run(exitNotFound, "status"), " run: millpond ")
	assert.NotContains(t, command, "guest")
	words, err := exec.Command("sh", "-c", `printf '%s\n' `+command).Output()
	require.NoError(t, err)
	assert.Equal(t, 3, strings.Count(run(0, strings.Split(strings.TrimSpace(string(words)), "\n")...), "is set"))

	run(0, "dlq", "import", "--", queue)
	run(0, "topology", "verify", "--", queue)
	pond := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(config.URL, "classic"), ManagementURL: config.ManagementURL})
	_, err = pond.Subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), queue)
	require.NoError(t, err)
	page, series = dashboards(t, config, queue)
	assert.NotContains(t, page, "harms")
	assert.Contains(t, series, `millpond_harmful_policies{queue="`+queue+`"} 0`)
	assert.Contains(t, series, `millpond_parked_messages{queue="`+queue+`"} 3`, "they outlive the policy's TTL")
}

func TestApplyAndExportShieldTheLadderButCannotOverrideAnOperator(t *testing.T) {
	t.Parallel()
	broker := testenv.AMQPURL(t)
	sh := shell{t: t, flags: []string{"--url", broker, "--management-url", testenv.ManagementURL(t), "--backoff", "1s"}}
	testenv.SetPolicy(t, broker, "dead", ".", 2000, testenv.Policy{"dead-letter-routing-key": "dead", "max-length-bytes": 1000000})

	var exported struct{ Policies []json.RawMessage }
	require.NoError(t, json.Unmarshal([]byte(sh.expect(0, "topology", "export", "orders")), &exported))
	require.Len(t, exported.Policies, 4)
	assert.Contains(t, string(exported.Policies[0]), `"max-length-bytes": 1000000`)
	assert.Contains(t, sh.expect(exitNotFound, "topology", "verify", "orders"), "reroutes")
	testenv.Management(t, http.MethodPost, "definitions", map[string]any{"policies": exported.Policies}, nil)
	assert.NotContains(t, sh.expect(0, "topology", "apply", "orders"), "is set")

	testenv.SetPolicy(t, broker, "later", "^millpond", 3000, testenv.Policy{"expires": 3600000})
	assert.Contains(t, sh.expect(0, "topology", "apply", "orders"), "millpond-shield.millpond.ladder is set, at priority 3001")

	testenv.SetOperatorPolicy(t, broker, "plan", ".", testenv.Policy{"message-ttl": 3600000})
	assert.Contains(t, sh.expect(exitNotFound, "topology", "apply", "orders"), "no shield can override an operator policy")
}

func TestALoginThatIsNoPolicymakerCanCheckButNotShield(t *testing.T) {
	t.Parallel()
	broker, user := testenv.AMQPURL(t), testenv.Name(t)
	testenv.Management(t, http.MethodPut, "users/"+user, map[string]string{"password": "hunter2", "tags": "management"}, nil)
	t.Cleanup(func() { testenv.Management(t, http.MethodDelete, "users/"+user, nil, nil) })
	testenv.Management(t, http.MethodPut, "permissions/"+testenv.VHost(broker)+"/"+user, map[string]string{"configure": "", "write": "", "read": ""}, nil)
	api, err := url.Parse(testenv.ManagementURL(t))
	require.NoError(t, err)
	api.User = url.UserPassword(user, "hunter2")
	sh := shell{t: t, flags: []string{"--url", broker, "--management-url", api.String(), "--backoff", "1s"}}

	sh.expect(0, "topology", "apply", "orders")
	testenv.SetPolicy(t, broker, "tidy", "^orders", 0, testenv.Policy{"expires": 3600000})
	sh.expect(exitNotFound, "topology", "verify", "orders")
	out := sh.expect(exitFailed, "topology", "apply", "orders")
	assert.Contains(t, out, "policymaker tag")
	assert.NotContains(t, out, "hunter2")
}

func TestOnABrokerWithNoStatisticsAndNoTransientQueues(t *testing.T) {
	t.Parallel()
	conf := []string{"management_agent.disable_metrics_collector = true"}
	refusesTransient := !strings.HasPrefix(os.Getenv("RABBITMQ_VERSION"), "3.10.")
	if refusesTransient {
		conf = append(conf, "deprecated_features.permit.transient_nonexcl_queues = false")
	}
	broker := testenv.StartRabbitMQ(t, conf...)
	config := deadletter.Config{URL: broker.URL(), ManagementURL: broker.ManagementURL()}
	sh := shell{t: t, flags: []string{"--url", config.URL, "--management-url", config.ManagementURL, "--backoff", "1h"}, stdin: parked}
	sh.expect(0, "topology", "apply", "orders")
	sh.expect(0, "dlq", "import", "orders")
	_, err := testenv.Channel(t, config.URL).QueueDeclare("orders", true, false, false, false, amqp091.Table{"x-queue-type": "quorum"})
	require.NoError(t, err)

	t.Run("held messages are unknown", func(t *testing.T) {
		assert.Regexp(t, `orders +0 +0 +0 +\? +0 +3 `, sh.expect(0, "status"))
		assert.Contains(t, sh.expect(0, "status", "--json"), `"held":null`)
		page, series := dashboards(t, config, "orders")
		assert.Contains(t, page, "Held messages are unknown")
		assert.NotContains(t, series, "millpond_held_messages")
	})

	t.Run("stalled queues are unknown", func(t *testing.T) {
		broker.Ctl("eval", "sys:suspend('%2F_orders'), sys:suspend('%2F_orders.retry.1h'), ra:stop_server(quorum_queues, {'%2F_orders.dlq', node()}).")
		out := sh.expect(exitFailed, "status")
		assert.Regexp(t, `orders +\? +\? +\? +\? +0 +\? +1s:0 10s:0 1h:\?`, out)
		assert.Contains(t, out, `"orders.dlq" is not answering`)
		for _, config := range []deadletter.Config{config, {URL: config.URL}} {
			page, series := dashboards(t, config, "orders")
			assert.Contains(t, page, "Not answering")
			assert.NotContains(t, page, "Nothing parked")
			assert.Contains(t, series, `millpond_depth_up{queue="orders"} 0`)
			assert.NotContains(t, series, "millpond_parked_messages")
			assert.NotContains(t, series, `delay="1h"`)
		}
	})

	t.Run("a non-durable preset is explained", func(t *testing.T) {
		if !refusesTransient {
			t.Skip("RabbitMQ 3.10 cannot be made to refuse them")
		}
		pond := testpond.New(t, millpond.Config{AMQP: amqp.NewNonDurableQueueConfig(config.URL)})
		_, err := pond.Subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), "fleeting")
		assert.ErrorContains(t, err, `queue "fleeting" is neither durable nor exclusive`)
		assert.ErrorContains(t, err, "use a NewDurable one")
	})
}
