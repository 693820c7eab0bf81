package brokerpolicy_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/brokerpolicy"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

func read(t *testing.T, url string, scope brokerpolicy.Scope) (*brokerpolicy.Survey, *management.Client) {
	t.Helper()
	api, err := management.New(testenv.ManagementURL(t), url, amqp091.Config{})
	require.NoError(t, err)
	survey, err := brokerpolicy.Read(t.Context(), api, scope)
	require.NoError(t, err)
	return survey, api
}

func declare(t *testing.T, url string, queues ...topology.Queue) {
	t.Helper()
	ch := testenv.Channel(t, url)
	for _, q := range queues {
		_, err := ch.QueueDeclare(q.Name, true, false, false, false, q.Arguments)
		require.NoError(t, err)
	}
}

// awaitPolicies waits until the broker itself reports these policies, by queue.
func awaitPolicies(t *testing.T, url string, want map[string]string) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		var queues []struct{ Name, Policy string }
		testenv.Management(t, http.MethodGet, "queues/"+testenv.VHost(url), nil, &queues)
		got := map[string]string{}
		for _, q := range queues {
			got[q.Name] = q.Policy
		}
		assert.Equal(c, want, got)
	}, 45*time.Second, 500*time.Millisecond)
}

func TestPoliciesAreMatchedAsTheBrokerMatchesThem(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	harmful, harmless := testenv.Policy{"expires": 3600000}, testenv.Policy{"max-length": 9}
	testenv.SetPolicy(t, url, "lookahead", `^look(?!safe)`, 0, harmful)
	testenv.SetPolicy(t, url, "bytes", `^b..\.`, 0, harmful)
	testenv.SetPolicy(t, url, "quoted", `^\Qq+\E`, -1, harmful)
	testenv.SetPolicy(t, url, "low", `^(outranked|masked)`, 1, harmful)
	testenv.SetPolicy(t, url, "high", `^outranked`, 2, harmless)
	testenv.SetPolicy(t, url, "classic", `^masked`, 2, testenv.Policy{"queue-mode": "lazy"})
	testenv.SetPolicy(t, url, "lazy", `^lazy`, 2, testenv.Policy{"queue-mode": "lazy", "expires": 3600000})
	testenv.SetPolicy(t, url, "rest", `^(looksafe|lazy|millpond)`, 0, harmless)
	want := map[string]string{"look": "lookahead", "looksafe": "rest", "bé": "bytes", "q+": "quoted", "outranked": "high", "masked": "low", "lazy": "rest"}

	var scope brokerpolicy.Scope
	onBroker := map[string]string{}
	for queue, policy := range want {
		scope.WorkQueues, onBroker[queue+".dlq"] = append(scope.WorkQueues, queue), policy
		declare(t, url, scope.Scheme.DLQ(queue))
	}
	awaitPolicies(t, url, onBroker)

	survey, _ := read(t, url, scope)
	got := map[string]string{}
	for _, policy := range survey.Harm().Policies {
		got[policy.WorkQueue] += policy.Name
	}
	assert.Equal(t, map[string]string{"look": "lookahead", "bé": "bytes", "q+": "quoted", "masked": "low"}, got)
}

func TestAShieldCoversEveryQueueOfOursAndNoOther(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		scheme topology.Scheme
		queue  string
	}{
		"odd name":   {queue: "it's (a) $café/+.*"},
		"long name":  {queue: strings.Repeat("é", 124)},
		"own scheme": {topology.Scheme{TierName: "wait[{delay}].{queue}", DLQName: "{queue}_error", Prefix: "sh+red"}, "orders"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url, scheme := testenv.AMQPURL(t), c.scheme
			testenv.SetPolicy(t, url, "all", ".", 5000, testenv.Policy{"expires": 3600000, "max-length": 1000000000, "overflow": "drop-head"})
			scope := brokerpolicy.Scope{Scheme: scheme, WorkQueues: []string{c.queue}}
			survey, api := read(t, url, scope)
			require.NotNil(t, survey.Harm())
			for _, shield := range survey.Shields() {
				assert.Equal(t, map[string]any{"max-length": 1e9, "overflow": "reject-publish"}, shield.Definition)
				require.NoError(t, api.SetPolicy(t.Context(), shield))
			}

			shared := "millpond-shield." + strings.TrimSuffix(strings.TrimSuffix(scheme.CatchAll().Name, ".dlq"), "_error")
			want := map[string]string{}
			for policy, queues := range map[string][]topology.Queue{
				"all":                                   {{Name: c.queue}, {Name: c.queue + ".eu"}, scheme.DLQ(c.queue + "2")},
				"millpond-shield." + c.queue + ".tiers": {scheme.Tier(c.queue, 90*time.Minute+time.Millisecond, 9)},
				"millpond-shield." + c.queue + ".dlq":   {scheme.DLQ(c.queue)},
				shared + ".ladder":                      {layout.Of(scheme).Exit(topology.Destination{Exchange: "events"})},
				shared + ".dlq":                         {scheme.CatchAll()},
			} {
				declare(t, url, queues...)
				for _, q := range queues {
					want[q.Name] = policy
				}
			}
			awaitPolicies(t, url, want)
			survey, _ = read(t, url, scope)
			assert.Nil(t, survey.Harm())
		})
	}
}
