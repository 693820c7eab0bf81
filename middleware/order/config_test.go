package order_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/policies"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestKeyText(t *testing.T) {
	for _, c := range []struct {
		key       order.Key
		spellings []string // the first is what it writes
	}{
		{order.Key{}, []string{"", " \n"}},
		{order.None, []string{"none", "Off", " never "}},
		{order.ByCorrelationID, []string{"correlation-id", " Correlation-ID\r\n"}},
		{order.ByRoutingKey, []string{"routing-key", "ROUTING-KEY"}},
		{order.ByHeader("Account-ID"), []string{"header:Account-ID", " Header : Account-ID "}},
		{order.ByHeader("a:off"), []string{"header:a:off"}},
	} {
		text, err := c.key.MarshalText()
		require.NoError(t, err)
		assert.Equal(t, c.spellings[0], string(text))
		for _, spelling := range c.spellings {
			key := order.ByHeader("earlier")
			require.NoError(t, key.UnmarshalText([]byte(spelling)))
			assert.Equal(t, c.key, key, "%q", spelling)
		}
	}
	for _, text := range []string{"account_id", "header", "header: ", "func", "routing-key:a", "none:a", ":a"} {
		assert.ErrorContains(t, new(order.Key).UnmarshalText([]byte(text)), "use header:NAME", "%q", text)
	}
	_, err := order.ByFunc(func(*message.Message) string { return "" }).MarshalText()
	assert.ErrorContains(t, err, "no text form")
}

func load(t *testing.T, text string) (millpond.Config, error) {
	t.Helper()
	config := millpond.Config{Default: millpond.Policy{Order: order.Config{Store: order.NewMemoryStore()}}}
	err := config.LoadPolicies([]byte(text))
	return config, err
}

func TestPoliciesFromAFileAreInheritedAndSwitchedOff(t *testing.T) {
	config, err := load(t, `
default:
  order: {key: "header:account_id", when_parked: " Continue", lost_after: 1h}
handlers:
  inherits: {retry: {wait: In-Broker}}
  own: {order: {whenParked: park-behind, lostAfter: 2d}}
  mail: {order: off, retry: {wait: in-place}}
  audit: {order: {key: none}}
`)
	require.NoError(t, err)
	assert.Equal(t, retry.InBroker, config.Handlers["inherits"].Retry.Wait)
	assert.Equal(t, retry.InPlace, config.Handlers["mail"].Retry.Wait)
	assert.Equal(t, order.ByHeader("account_id"), config.Default.Order.Key)
	policies, err := policies.New(policies.Config{AMQP: config.AMQP, OnOutcome: config.OnOutcome, Logger: config.Logger}, config.Default, config.Handlers)
	require.NoError(t, err)
	defer policies.Close()

	of := policies.Orders().Of
	assert.Nil(t, of("mail"))
	assert.Nil(t, of("audit"))
	assert.Same(t, config.Default.Order.Store, of("own").Store)
	assert.Equal(t, []any{true, time.Hour}, []any{of("inherits").Continue, of("inherits").LostAfter})
	assert.Equal(t, []any{false, 48 * time.Hour}, []any{of("own").Continue, of("own").LostAfter})
}

func TestDefaults(t *testing.T) {
	config := order.Config{Store: order.NewMemoryStore()}
	ordered, err := order.New(config, "", nil)
	require.NoError(t, err)
	require.Nil(t, ordered, "a store alone keeps no order")

	config.Key = order.ByRoutingKey
	ordered, err = order.New(config, "", nil)
	require.NoError(t, err)
	assert.False(t, ordered.Continue)
	assert.Equal(t, 10*time.Minute, ordered.LostAfter)
}

func TestAPolicyReadsBackAsItWasWritten(t *testing.T) {
	for _, policy := range []millpond.Policy{
		{},
		{Order: order.Config{Key: order.None}, Retry: retry.Config{Wait: retry.InPlace}},
		{Order: order.Config{Key: order.ByHeader("id"), WhenParked: order.Continue}},
	} {
		for _, marshal := range []func(any) ([]byte, error){json.Marshal, yaml.Marshal} {
			text, err := marshal(map[string]any{"default": policy})
			require.NoError(t, err)
			var config millpond.Config
			require.NoError(t, config.LoadPolicies(text), "%s", text)
			assert.Equal(t, policy.Order, config.Default.Order, "%s", text)
			assert.Equal(t, policy.Retry.Wait, config.Default.Retry.Wait, "%s", text)
		}
	}
}

func TestABadFileIsRefusedWithItsCause(t *testing.T) {
	for text, want := range map[string]string{
		"order: {key: account_id}":  `key "account_id" is unknown`,
		"order: {kye: none}":        "kye",
		"order: {lostAfter: soon}":  "soon",
		"order: {lostAfter: 10ms}":  "Order.LostAfter is 10ms",
		"order: {whenParked: skip}": `Order.WhenParked is "skip"; use park-behind or continue`,
		"retry: {wait: 5s}":         `Retry.Wait is "5s"; use in-broker or in-place`,
	} {
		config, err := load(t, "default: {"+text+"}")
		if err == nil {
			_, err = policies.New(policies.Config{AMQP: config.AMQP, OnOutcome: config.OnOutcome, Logger: config.Logger}, config.Default, config.Handlers)
		}
		assert.ErrorContains(t, err, want, text)
	}
}

func TestABadConfigIsRefusedWithItsCause(t *testing.T) {
	store := order.NewMemoryStore()
	for want, config := range map[string]order.Config{
		"Order.Store is nil":          {Key: order.ByRoutingKey},
		"name a header":               {Key: order.ByHeader(" "), Store: store},
		"ByFunc(nil)":                 {Key: order.ByFunc(nil), Store: store},
		"Order.LostAfter is -1s":      {LostAfter: -time.Second},
		"Order.LostAfter is 10000h0m": {LostAfter: 10_000 * time.Hour},
	} {
		_, err := order.New(config, "", nil)
		assert.ErrorContains(t, err, want)
	}
}
