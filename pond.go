package millpond

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/policies"
	"github.com/millpond-go/millpond/internal/pondclient"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/rabbitmq"
)

// Pond applies a service's policies to its handlers, over its own connections to RabbitMQ.
type Pond struct {
	config    Config
	policies  *policies.Set
	home      *brokerClient
	publisher message.Publisher
	// subscribes is set once the pond has made a subscriber or adapted a config.
	subscribes atomic.Bool

	mu      sync.Mutex
	clients map[amqp.ConnectionConfig]*brokerClient // nil once closed
}

// brokerClient is the pond's client of one broker.
type brokerClient struct {
	*rabbitmq.Client
	pondclient.Methods
}

// Subscriber has the methods of a stock subscriber.
type Subscriber interface {
	message.Subscriber
	message.SubscribeInitializer
	IsConnected() bool
}

// New checks config and connects to the broker. No error holds the password.
func New(config Config) (*Pond, error) {
	own := &struct{ message.Publisher }{} // filled in below: a bad policy is refused before any dialing
	if config.Default.Poison.Publisher == nil {
		config.Default.Poison.Publisher = own
	}
	set, err := policies.New(policies.Config{AMQP: config.AMQP, OnOutcome: config.OnOutcome, Logger: config.Logger}, config.Default, config.Handlers)
	if err != nil {
		return nil, fmt.Errorf("millpond: %w", err)
	}
	p := &Pond{config: config, policies: set, clients: map[amqp.ConnectionConfig]*brokerClient{}}
	if p.home, err = p.client(config.AMQP.Connection); err != nil {
		set.Close()
		return nil, err
	}
	if p.publisher, err = p.NewPublisher(PublisherConfig{}); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	own.Publisher = p.publisher
	return p, nil
}

// Middleware is the message.HandlerMiddleware to add to a router or a handler.
// It leaves handlers on other Pub/Subs alone.
func (p *Pond) Middleware(next message.HandlerFunc) message.HandlerFunc {
	return p.home.Adopt(p.policies.Middleware(next), next)
}

// Plugin is a message.RouterPlugin. It stops the router from starting if Config.Handlers
// has a name that none of its handlers has, as that policy would silently not apply.
// It also lets the pond hear the error of any publisher that fails a handler's outputs.
func (p *Pond) Plugin(router *message.Router) error { return p.policies.Plugin(router) }

// Pause stops a handler from fetching until [Pond.Resume]. Running calls finish, and
// what was already fetched keeps its place in the queue. A wrong name is an error once
// [Pond.Plugin] has run.
func (p *Pond) Pause(handler string) error { return p.policies.Pause(handler) }

// Resume lets a paused handler fetch again.
func (p *Pond) Resume(handler string) error { return p.policies.Resume(handler) }

// Health returns the state of the pond's connections and subscriptions, without waiting for the
// broker. [health.Readiness] and [health.Liveness] serve it to probes.
func (p *Pond) Health() health.Report {
	clients := p.openClients()
	report := health.Report{Connected: len(clients) > 0}
	for _, client := range clients {
		part := client.Health()
		report.Connected = report.Connected && part.Connected
		report.Subscriptions = append(report.Subscriptions, part.Subscriptions...)
	}
	return report
}

func (p *Pond) openClients() []*brokerClient {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.clients))
}

// Publisher returns the pond's publisher. Its success means confirmed and routed, and it
// honours Watermill's delay metadata; see [rabbitmq.Publisher].
func (p *Pond) Publisher() message.Publisher { return p.publisher }

// NewPublisher returns a publisher with other settings, or for another amqp.Config.
func (p *Pond) NewPublisher(config PublisherConfig) (message.Publisher, error) {
	client, err := p.resolve(&config.AMQP)
	if err != nil {
		return nil, err
	}
	return prefixed[message.Publisher](client.NewPublisher(config))
}

// NewSubscriber returns a subscriber that any number of handlers can share; see [rabbitmq.Subscriber].
func (p *Pond) NewSubscriber(config SubscriberConfig) (Subscriber, error) {
	client, err := p.resolve(&config.AMQP)
	if err != nil {
		return nil, err
	}
	p.subscribes.Store(true)
	return prefixed[Subscriber](client.NewSubscriber(config, p.policies.CertainTiers()...))
}

// Adapt returns config made fit for the stock amqp.NewSubscriber under [Pond.Middleware].
// That subscriber is serial, abandons its running handler when it closes, and cannot set
// aside a message that crashes the process, so prefer [Pond.NewSubscriber].
func (p *Pond) Adapt(config amqp.Config) (amqp.Config, error) {
	client, err := p.resolve(&config)
	if err != nil {
		return amqp.Config{}, err
	}
	if orders := p.policies.Orders(); orders != nil && orders.Uniform {
		return amqp.Config{}, fmt.Errorf("millpond: %w", scheduler.ErrSerialSubscriber)
	}
	p.subscribes.Store(true)
	return prefixed(client.Adapt(config, p.policies.CertainTiers()...))
}

// Close closes the pond's subscribers, which waits for their running handlers, and then its connections.
func (p *Pond) Close() error {
	defer p.policies.Close()
	p.mu.Lock()
	clients := p.clients
	p.clients = nil
	p.mu.Unlock()
	var draining sync.WaitGroup
	for _, client := range clients {
		draining.Go(client.Drain) // a handler may publish through any of them
	}
	draining.Wait()
	var errs []error
	for _, client := range clients {
		errs = append(errs, client.Close())
	}
	return errors.Join(errs...)
}

// resolve fills in what config leaves to the pond, and returns the client of its broker.
func (p *Pond) resolve(config *amqp.Config) (*brokerClient, error) {
	home := p.config.AMQP
	*config = amqpconfig.Or(*config, home)
	if config.Connection.AmqpURI == "" || config.Connection.AmqpURI == home.Connection.AmqpURI && config.Connection.TLSConfig == nil && config.Connection.AmqpConfig == nil {
		config.Connection = home.Connection
	}
	return p.client(config.Connection)
}

func (p *Pond) client(connection amqp.ConnectionConfig) (*brokerClient, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.clients == nil {
		return nil, fmt.Errorf("millpond: the pond is %w", rabbitmq.ErrClosed)
	}
	if client := p.clients[connection]; client != nil {
		return client, nil
	}
	config := rabbitmq.Config{Connection: connection, Scheme: p.config.Scheme, Logger: p.policies.Logger(), OnOutcome: p.policies.Report}
	if connection.AmqpURI == p.config.AMQP.Connection.AmqpURI {
		config.FailoverURLs = p.config.FailoverURLs
	}
	if link.SameBroker(connection.AmqpURI, p.config.AMQP.Connection.AmqpURI) {
		config.ManagementURL = p.config.ManagementURL
	}
	client, err := prefixed(rabbitmq.Connect(config))
	if err != nil {
		return nil, err
	}
	hooks := pondclient.Hooks{PolicyOf: p.policies.Of, Orders: p.policies.Orders(), Schedules: p.policies.Schedules}
	p.clients[connection] = &brokerClient{client, client.JoinPond(hooks)}
	return p.clients[connection], nil
}

func prefixed[T any](value T, err error) (T, error) {
	if err != nil {
		var none T // not a typed nil
		return none, fmt.Errorf("millpond: %w", err)
	}
	return value, nil
}
