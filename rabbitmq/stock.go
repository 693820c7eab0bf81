package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/topology"
)

// The stock subscriber replaces a message's context, so the delivery travels from the
// marshaler to the middleware as a ticket in the metadata.
const ticketKey = "millpond-ticket"

var tickets sync.Map // ticket → *stockArrival

type stockArrival struct {
	adapter   *adapter
	raw       amqp091.Delivery
	uuid      string
	decodeErr error
}

// adapter learns each topic's queue as the stock subscriber declares it.
type adapter struct {
	amqp.TopologyBuilder
	client *Client
	config amqp.Config
	tiers  []time.Duration

	mu       sync.Mutex
	queues   map[string]*workQueue
	handlers map[[2]string]*stockHandler
	pauses   map[*workQueue]func() *pauseWatch
}

// adapt returns config for a stock amqp.Subscriber whose handlers run under [Client.adopt].
// Any tiers given are declared with each subscription, and the rest at its first delivery.
func (c *Client) adapt(config amqp.Config, tiers ...time.Duration) (amqp.Config, error) {
	if err := amqpconfig.CheckSubscribing(config); err != nil {
		return amqp.Config{}, err
	}
	if config.Consume.NoRequeueOnNack {
		return amqp.Config{}, errors.New("AMQP.Consume.NoRequeueOnNack is set, so the stock subscriber would drop the message in hand when it closes; unset it, and use poison.Reject")
	}
	a := &adapter{
		TopologyBuilder: topologyBuilder(config), client: c, config: config, tiers: tiers,
		queues: map[string]*workQueue{}, handlers: map[[2]string]*stockHandler{}, pauses: map[*workQueue]func() *pauseWatch{},
	}
	config.Marshaler, config.TopologyBuilder = stockMarshaler{lossless(config.Marshaler), a}, a
	return config, nil
}

func (a *adapter) BuildTopology(ch *amqp091.Channel, params amqp.BuildTopologyParams, config amqp.Config, logger watermill.LoggerAdapter) error {
	if config.Consume.NoRequeueOnNack {
		return errors.New("NoRequeueOnNack was set after the config was adapted, and would drop messages; unset it")
	}
	queue, err := a.register(params, config)
	if err != nil {
		return err
	}
	if err := a.TopologyBuilder.BuildTopology(ch, params, config, logger); err != nil {
		return topology.Explain(topology.Queue{Name: queue.name, Arguments: config.Queue.Arguments}, err)
	}
	if err := queue.prepare(a.client.openCtx, time.Now()); err != nil {
		return err
	}
	a.pauseOf(queue)
	return nil
}

// pauseOf starts a watch that lasts as long as the client, since a stock subscriber does not say when it closes.
func (a *adapter) pauseOf(queue *workQueue) *pauseWatch {
	a.mu.Lock()
	watch := a.pauses[queue]
	a.mu.Unlock()
	return watch()
}

func (a *adapter) register(params amqp.BuildTopologyParams, config amqp.Config) (*workQueue, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if queue := a.queues[params.Topic]; queue != nil {
		if queue.name != params.QueueName {
			return nil, fmt.Errorf("topic %q has two queues, %q and %q, and a retry could not tell them apart; adapt a config for each subscriber",
				params.Topic, queue.name, params.QueueName)
		}
		return queue, nil
	}
	if err := amqpconfig.CheckSource(config, params); err != nil {
		return nil, err
	}
	queue := a.client.newWorkQueue(params, config)
	queue.expect(a.tiers)
	a.queues[params.Topic] = queue
	a.pauses[queue] = sync.OnceValue(func() *pauseWatch { return a.client.pauses.watch(queue, true) })
	return queue, nil
}

type stockMarshaler struct {
	Marshaler
	adapter *adapter
}

// Unmarshal passes on even a message that cannot be decoded, for the middleware to park.
// An error here would have the stock subscriber nack it in a loop.
func (m stockMarshaler) Unmarshal(d amqp091.Delivery) (*message.Message, error) {
	if d.Acknowledger == nil {
		return nil, errors.New("the consumer has ended") // the stock subscriber read a closed channel
	}
	a := arriveUnnamed(d)
	msg, err := m.decode(a)
	if err != nil {
		msg = a.undecoded()
	}
	ticket := uuid.New().String()
	tickets.Store(ticket, &stockArrival{adapter: m.adapter, raw: d, uuid: msg.UUID, decodeErr: err})
	runtime.AddCleanup(msg, func(ticket string) { tickets.Delete(ticket) }, ticket)
	msg.Metadata.Set(ticketKey, ticket)
	return msg, nil
}

// stockReturning reports whether the stock subscriber has nacked msg, which it does as it closes.
func stockReturning(msg *message.Message) func() bool {
	ctx, acked := msg.Context(), msg.Acked()
	return func() bool {
		select {
		case <-acked:
			return false
		default:
			return errors.Is(ctx.Err(), context.Canceled)
		}
	}
}
