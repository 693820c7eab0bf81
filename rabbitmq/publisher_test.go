package rabbitmq_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/rabbitmq"
)

func newPublisher(t *testing.T, url string, config rabbitmq.PublisherConfig) *rabbitmq.Publisher {
	if config.AMQP.Marshaler == nil {
		config.AMQP = amqp.NewDurableQueueConfig("")
	}
	publisher, err := connect(t, url).NewPublisher(config)
	require.NoError(t, err)
	return publisher
}

func newQueue(t *testing.T, url string, arguments amqp091.Table) string {
	queue, err := testenv.Channel(t, url).QueueDeclare(testenv.Name(t), true, false, false, false, arguments)
	require.NoError(t, err)
	return queue.Name
}

func changing(change func(*amqp091.Publishing)) rabbitmq.PublisherConfig {
	config := amqp.NewDurableQueueConfig("")
	config.Marshaler = amqp.DefaultMarshaler{PostprocessPublishing: func(p amqp091.Publishing) amqp091.Publishing {
		change(&p)
		return p
	}}
	return rabbitmq.PublisherConfig{AMQP: config}
}

func TestEachReturnIsPinnedOnItsOwnMessage(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	queue := newQueue(t, url, nil)
	require.NoError(t, testenv.Channel(t, url).QueueBind(queue, "", "amq.headers", false, amqp091.Table{"route": queue}))
	config := amqp.NewDurablePubSubConfig("", nil)
	config.Exchange.Type = "headers"
	publisher := newPublisher(t, url, rabbitmq.PublisherConfig{AMQP: config})

	var publishers sync.WaitGroup
	for range 8 {
		publishers.Go(func() {
			var messages, unroutable []*message.Message
			for i := range 700 {
				msg := message.NewMessage(fmt.Sprint(i), []byte("the same body"))
				if msg.Metadata.Set("route", queue); i%7 == 0 {
					msg.Metadata.Set("route", "nowhere")
					unroutable = append(unroutable, msg)
				}
				messages = append(messages, msg)
			}
			err := publisher.Publish("amq.headers", messages...)
			assert.ErrorIs(t, err, rabbitmq.ErrUnroutable)
			assert.ErrorContains(t, err, "312 NO_ROUTE")
			var failure *rabbitmq.PublishError
			if assert.ErrorAs(t, err, &failure) && assert.Len(t, failure.Failed, len(unroutable)) {
				for i, failed := range failure.Failed {
					assert.Same(t, unroutable[i], failed.Message)
				}
			}
		})
	}
	publishers.Wait()
	assert.Equal(t, 8*600, testenv.Depth(t, url, queue))
}

func TestUnroutableCanBeAllowedAndANackCannot(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	publisher := newPublisher(t, url, rabbitmq.PublisherConfig{AllowUnroutable: true})
	assert.NoError(t, publisher.Publish(testenv.Name(t), message.NewMessage("1", nil)))

	full := newQueue(t, url, amqp091.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
	assert.ErrorIs(t, publisher.Publish(full, message.NewMessage("1", nil)), rabbitmq.ErrRefused)
}

func TestAMessageThatClosesTheChannelFailsAlone(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	queue := newQueue(t, url, nil)
	publisher := newPublisher(t, url, changing(func(p *amqp091.Publishing) {
		if string(p.Body) == "forged" {
			p.UserId = "someone else"
		}
	}))

	var publishers sync.WaitGroup
	for range 16 {
		publishers.Go(func() {
			for range 50 {
				assert.NoError(t, publisher.Publish(queue, message.NewMessage("good", nil)))
			}
		})
	}
	for range 5 {
		err := publisher.Publish(queue, message.NewMessage("bad", []byte("forged")))
		assert.ErrorIs(t, err, rabbitmq.ErrRefused)
		assert.ErrorContains(t, err, "user_id")
	}
	publishers.Wait()
	assert.GreaterOrEqual(t, testenv.Depth(t, url, queue), 16*50)
}

func TestADeletedExchangeIsDeclaredAgain(t *testing.T) {
	t.Parallel()
	url, exchange := testenv.AMQPURL(t), testenv.Name(t)
	publisher := newPublisher(t, url, rabbitmq.PublisherConfig{AMQP: amqp.NewDurablePubSubConfig("", nil), AllowUnroutable: true})
	require.NoError(t, publisher.Publish(exchange, message.NewMessage("1", nil)))
	require.NoError(t, testenv.Channel(t, url).ExchangeDelete(exchange, false, false))
	assert.NoError(t, publisher.Publish(exchange, message.NewMessage("2", nil)))
}

func nested(depth int) any {
	if depth == 0 {
		return "leaf"
	}
	return amqp091.Table{"k": nested(depth - 1)}
}

func TestAMessagePastALimitIsRefusedBeforeAnyIsSent(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	queue := newQueue(t, url, nil)
	var change func(*amqp091.Publishing)
	publisher := newPublisher(t, url, changing(func(p *amqp091.Publishing) {
		if len(p.Body) > 0 {
			change(p)
		}
	}))
	for want, bad := range map[string]func(*amqp091.Publishing){
		"the limit is 98304":         func(p *amqp091.Publishing) { p.Headers["big"] = strings.Repeat("x", 100_000) },
		"nested more than 32 deep":   func(p *amqp091.Publishing) { p.Headers["deep"] = nested(33) },
		"a name of 256 bytes":        func(p *amqp091.Publishing) { p.Headers[strings.Repeat("k", 256)] = "v" },
		"the limit is 8192":          func(p *amqp091.Publishing) { p.Headers["list"] = make([]any, 8193) },
		"would be cut to 32 bits":    func(p *amqp091.Publishing) { p.Headers["n"] = 1 << 40 },
		"no type for a []string":     func(p *amqp091.Publishing) { p.Headers["list"] = []string{} },
		"header CC is reserved":      func(p *amqp091.Publishing) { p.Headers["CC"] = "bob" },
		"correlation_id is 300":      func(p *amqp091.Publishing) { p.CorrelationId = strings.Repeat("c", 300) },
		`expiration is "one minute"`: func(p *amqp091.Publishing) { p.Expiration = "one minute" },
	} {
		change = bad
		assert.ErrorContains(t, publisher.Publish(queue, message.NewMessage("good", nil), message.NewMessage("bad", []byte("x"))), want)
	}
	assert.Equal(t, 0, testenv.Depth(t, url, queue))

	change = func(p *amqp091.Publishing) {
		p.Headers["deep"], p.Headers["big"] = nested(32), strings.Repeat("x", 97_000)
	}
	require.NoError(t, publisher.Publish(queue, message.NewMessage("at the limits", []byte("x"))))
	assert.Equal(t, nested(32), testenv.Take(t, url, queue).Headers["deep"])
}

func TestThousandsOfFirstPublishesToExchangesAllSucceed(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	config := amqp.NewDurablePubSubConfig("", nil)
	publisher := newPublisher(t, url, rabbitmq.PublisherConfig{AMQP: config, AllowUnroutable: true})

	var publishers sync.WaitGroup
	start := make(chan struct{})
	for i := range 3000 {
		publishers.Go(func() {
			<-start
			assert.NoError(t, publisher.Publish(fmt.Sprint("events", i%3), message.NewMessage("1", nil)))
		})
	}
	close(start)
	publishers.Wait()
}

func TestADirectReplyCountsAsSentOnce(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	queue, caller := newQueue(t, url, nil), testenv.Channel(t, url)
	replies, err := caller.Consume("amq.rabbitmq.reply-to", "", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, caller.Publish("", queue, false, false, amqp091.Publishing{ReplyTo: "amq.rabbitmq.reply-to"}))
	replyTo := testenv.Take(t, url, queue).ReplyTo

	publisher := newPublisher(t, url, rabbitmq.PublisherConfig{})
	for _, answer := range []string{"first", "second"} {
		require.NoError(t, publisher.Publish(replyTo, message.NewMessage(answer, []byte(answer))))
		assert.Equal(t, answer, string((<-replies).Body))
	}
}
