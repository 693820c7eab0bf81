package integration

import (
	"encoding/json"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestABadPolicyIsRefusedBeforeDialingWithHandlerFieldValueAndFix(t *testing.T) {
	for want, policy := range map[string]millpond.Policy{
		"Retry.Backoff step 2 is 500µs; queue TTLs are whole milliseconds, use at least 1ms": withSteps(time.Second, 500*time.Microsecond),
		"Retry.Backoff field Retries is 0; use 1 to 10000, or retry.Never":                   {Retry: retry.Config{Backoff: retry.Exponential{Initial: time.Second}}},
		"Retry.Jitter is -1; use a fraction":                                                 {Retry: retry.Config{Jitter: -1}},
		"Retry.Rules[0].When is nil":                                                         {Retry: retry.Config{Rules: []retry.Rule{{}}}},
		"Poison.Action is Reject, but AMQP.Queue.Arguments has no x-dead-letter-exchange":    givingUp(poison.Reject),
		`Poison.Action is Republish(""); name a topic`:                                       givingUp(poison.Republish("")),
		"Brake.Failures is 1; use 2":                                                         {Brake: brake.Config{Failures: 1}},
	} {
		_, err := millpond.New(millpond.Config{Handlers: map[string]millpond.Policy{"billing": policy}})
		assert.ErrorContains(t, err, `handler "billing": `+want)
	}
}

func TestABadURLOrPasswordIsAClearErrorThatHidesThePassword(t *testing.T) {
	t.Parallel()
	refusing := testenv.NewProxy(t, testenv.AMQPURL(t))
	refusing.Refuse()
	host := func(brokerURL string) string {
		parsed, err := url.Parse(brokerURL)
		require.NoError(t, err)
		return parsed.Host
	}
	live := host(testenv.AMQPURL(t))
	for brokerURL, want := range map[string]string{
		"":                                             "AmqpURI is empty",
		"guest:hunter2@" + live:                        "must start with amqp://",
		"amqp://guest:hunter2@" + live:                 "username or password not allowed",
		"amqp://guest:hunter2@" + live + "x":           "malformed",
		"amqp://guest:hunter2%@" + live:                "percent-encode",
		"amqp://guest:hun ter2@" + live:                "percent-encode",
		"amqp://guest:123/hunter2@" + live:             "percent-encode",
		"amqp://guest:x@hunter2#@" + live:              "percent-encode",
		"amqp://guest:guest@" + live + "/no-such":      `vhost "no-such"`,
		"amqp://guest:hunter2@" + host(refusing.URL()): "connect to RabbitMQ at " + host(refusing.URL()),
	} {
		var logs logBuffer
		_, err := millpond.New(millpond.Config{AMQP: amqp.NewDurableQueueConfig(brokerURL), Logger: logs.logger()})
		require.ErrorContains(t, err, want, brokerURL)
		assert.NotContains(t, err.Error()+logs.String(), "ter2")
	}
}

func TestAURLFromASecretFileMayEndInANewline(t *testing.T) {
	t.Parallel()
	pond, err := millpond.New(millpond.Config{AMQP: amqp.NewDurableQueueConfig(testenv.AMQPURL(t) + "\r\n")})
	require.NoError(t, err)
	require.NoError(t, pond.Close())
	_, err = pond.NewSubscriber(millpond.SubscriberConfig{})
	assert.ErrorContains(t, err, "closed")
}

func TestThePluginReportsAPolicyThatNoHandlerHas(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Handlers: map[string]millpond.Policy{"biling": {}}})
	r.Router.AddPlugin(r.Plugin)
	r.Router.AddConsumerHandler("billing", r.Queue, r.Subscriber(millpond.SubscriberConfig{}), failAlways)
	assert.ErrorContains(t, r.Router.Run(t.Context()), `a policy for "biling", but the router has no such handler; it has ["billing"]`)
}

func TestAPolicyReadsFromJSONAndYAML(t *testing.T) {
	for text, unmarshal := range map[string]func([]byte, any) error{
		`{"retry": {"backoff": "5M, 10m", "maxAge": "2d", "jitter": 0.2}, "poison": {"action": " Discard"}, "brake": {"failures": 9, "probe": "3s"}}`: json.Unmarshal,
		"retry: {backoff: '5M, 10m', maxage: 2d, jitter: 0.2}\r\npoison: {action: Discard}\r\nbrake: {failures: 9, probe: 3s}\r\n":                    yaml.Unmarshal,
	} {
		var policy millpond.Policy
		require.NoError(t, unmarshal([]byte(text), &policy))
		assert.Equal(t, "5m,10m", policy.Retry.Backoff.String())
		assert.Equal(t, []any{48 * time.Hour, 0.2, poison.Discard}, []any{policy.Retry.MaxAge, policy.Retry.Jitter, policy.Poison.Action})
		assert.Equal(t, brake.Config{Failures: 9, Probe: 3 * time.Second}, policy.Brake)
		assert.ErrorContains(t, unmarshal([]byte(strings.Replace(text, "10m", "10 moons", 1)), &policy), `step 2: " 10 moons" is not a delay`)
	}
}

func TestDefaultLogsHaveTheFirstRetryAndParkingAndAHookCannotBreakSettlement(t *testing.T) {
	t.Parallel()
	var logs logBuffer
	r := testpond.New(t, millpond.Config{Default: withSteps(10 * ms), Logger: logs.logger(), OnOutcome: func(o millpond.Outcome) {
		if o.Kind == delivery.Parked {
			panic("hook bug")
		}
	}})
	r.Handle(1, func(msg *message.Message) error {
		if string(msg.Payload) == "good" {
			return nil
		}
		return errBoom
	})
	r.Send(r.Queue, "good", "bad")
	r.Await(delivery.Parked, 1)
	require.NoError(t, r.Router.Close())

	lines := strings.Split(strings.TrimSpace(logs.String()), "\n")
	require.Len(t, lines, 4)
	assert.Contains(t, lines[0], "broker policies are unchecked")
	lines = lines[1:]
	assert.Regexp(t, `INFO msg="millpond: retried" handler=handler .* retry=0 delay=10ms reason=boom`, lines[0])
	assert.Regexp(t, `ERROR msg="millpond: parked" .* retry=1 reason=boom`, lines[1])
	assert.Contains(t, lines[2], "hook bug")
	r.AwaitDepth(r.Queue, 0)
}
