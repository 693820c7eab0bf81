package rabbitmq

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/brokerpolicy"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

func connectChecked(t *testing.T) (*Client, amqp.Config) {
	config := amqp.NewDurableQueueConfig(testenv.AMQPURL(t))
	client, err := Connect(Config{Connection: config.Connection, ManagementURL: testenv.ManagementURL(t), Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client, config
}

func TestOnlyTheQueuesOfOpenSubscriptionsAreKept(t *testing.T) {
	t.Parallel()
	client, config := connectChecked(t)
	ours, err := client.NewSubscriber(SubscriberConfig{AMQP: config}, time.Hour)
	require.NoError(t, err)
	adapted, err := client.adapt(config)
	require.NoError(t, err)
	stock, err := amqp.NewSubscriber(adapted, watermill.NopLogger{})
	require.NoError(t, err)
	defer stock.Close()
	request, answered := context.WithCancel(t.Context())
	defer answered()
	for suffix, ctx := range map[string]context.Context{"": t.Context(), "-reply": request} {
		_, err = ours.Subscribe(ctx, "ours"+suffix)
		require.NoError(t, err)
		_, err = stock.Subscribe(ctx, "stock"+suffix)
		require.NoError(t, err)
	}
	keeper := client.policies.keeper
	require.Eventually(t, func() bool { return keeper.mayHaveConsumers(t.Context(), "stock") }, 30*time.Second, 10*time.Millisecond)
	require.Len(t, keeper.declared(), 10)

	answered()
	want := []string{"ours.dlq", "ours.retry.1h", "ours.suspects", "stock.dlq", "stock.suspects"}
	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		keeper.forgetUnused(t.Context())
		assert.Equal(c, want, slices.Sorted(maps.Keys(keeper.declared())))
	}, 30*time.Second, 50*time.Millisecond)
}

func TestTheDeliveryLimitFollowsArgumentsAndPolicies(t *testing.T) {
	t.Parallel()
	client, config := connectChecked(t)
	url := config.Connection.AmqpURI
	limit := func(queue string, argument any) int {
		config.Queue.Arguments = amqp091.Table{"x-delivery-limit": argument}
		return client.newWorkQueue(amqp.BuildTopologyParams{QueueName: queue}, config).deliveryLimit()
	}
	byDefault := 20
	if major, _ := client.control.Version(); major == 3 {
		byDefault = brokerpolicy.NoLimit
	}
	assert.Equal(t, byDefault, limit("low", nil))
	assert.Equal(t, 50, limit("low", 50))

	testenv.SetPolicy(t, url, "low", "^low$", 0, testenv.Policy{"delivery-limit": 5})
	testenv.SetPolicy(t, url, "high", "^(high|capped|outranked|tied)$", 0, testenv.Policy{"delivery-limit": 100})
	testenv.SetPolicy(t, url, "above", "^outranked$", 1, testenv.Policy{"max-length": 9})
	testenv.SetPolicy(t, url, "beside", "^tied$", 0, testenv.Policy{"max-length": 9})
	testenv.SetOperatorPolicy(t, url, "cap", "^capped$", testenv.Policy{"delivery-limit": 7})
	client.policies.monitor.Check(t.Context())
	assert.Equal(t, 5, limit("low", nil))
	assert.Equal(t, 5, limit("low", 50))
	assert.Equal(t, 5, limit("low", -1))
	assert.Equal(t, 100, limit("high", nil))
	assert.Equal(t, 50, limit("high", 50))
	assert.Equal(t, 7, limit("capped", nil))
	assert.Equal(t, byDefault, limit("outranked", nil))
	assert.Equal(t, min(100, byDefault), limit("tied", nil))

	unanswered, cancel := context.WithCancel(t.Context())
	cancel()
	client.policies.monitor.Check(unanswered)
	assert.Equal(t, assumedDeliveryLimit, limit("high", nil))
}
