package rabbitmq_test

import (
	"fmt"
	"log/slog"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/rabbitmq"
)

func connect(t *testing.T, url string) *rabbitmq.Client {
	client, err := rabbitmq.Connect(rabbitmq.Config{Connection: amqp.ConnectionConfig{AmqpURI: url}, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	return client
}

// The parts of tests.TestPubSub, called one by one because it skips those that do not
// apply, and here a skip is a failure. Its TestReconnect has a data race of its own.
func TestWatermillPubSubSuite(t *testing.T) {
	type part = func(*testing.T, tests.TestContext, tests.PubSubConstructor)
	anyOrder := []part{
		tests.TestPublishSubscribe, tests.TestConcurrentSubscribe, tests.TestConcurrentSubscribeMultipleTopics,
		tests.TestResendOnError, tests.TestContinueAfterSubscribeClose, tests.TestConcurrentClose,
		tests.TestContinueAfterErrors, tests.TestPublisherClose, tests.TestTopic, tests.TestMessageCtx, tests.TestSubscribeCtx,
	}
	inOrder := []part{tests.TestNoAck, tests.TestPublishSubscribeInOrder}

	for concurrency, parts := range map[int][]part{1: append(inOrder, anyOrder...), 8: anyOrder} {
		t.Run(fmt.Sprint("concurrency ", concurrency), func(t *testing.T) {
			t.Parallel()
			client := connect(t, testenv.AMQPURL(t))
			inGroup := func(t *testing.T, group string) (message.Publisher, message.Subscriber) {
				config := amqp.NewDurablePubSubConfig("", amqp.GenerateQueueNameTopicNameWithSuffix(group))
				publisher, err := client.NewPublisher(rabbitmq.PublisherConfig{AMQP: config})
				require.NoError(t, err)
				subscriber, err := client.NewSubscriber(rabbitmq.SubscriberConfig{AMQP: config, Concurrency: concurrency, DrainTimeout: 2 * time.Second})
				require.NoError(t, err)
				return publisher, subscriber
			}
			newContext := func() tests.TestContext {
				return tests.TestContext{TestID: tests.NewTestID(), Features: tests.Features{
					ConsumerGroups: true, Persistent: true, GuaranteedOrder: concurrency == 1, GuaranteedOrderWithSingleSubscriber: true,
				}}
			}
			for _, part := range parts {
				name := runtime.FuncForPC(reflect.ValueOf(part).Pointer()).Name()
				t.Run(name[strings.LastIndex(name, ".")+1:], func(t *testing.T) {
					t.Parallel()
					part(t, newContext(), func(t *testing.T) (message.Publisher, message.Subscriber) { return inGroup(t, "test") })
				})
			}
			t.Run("TestConsumerGroups", func(t *testing.T) { tests.TestConsumerGroups(t, newContext(), inGroup) })
		})
	}
}
