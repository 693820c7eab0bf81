// Package rabbitmq is Millpond's transport: a lossless marshaler, a publisher that is
// confirmed and routed, and a concurrent subscriber that owns settlement. All are driven by
// a watermill-amqp Config.
//
// Most programs reach it through the millpond package. Use it directly to put single
// middlewares on a router, or to give a stock subscriber the [Marshaler].
package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/cenkalti/backoff/v7"

	"github.com/millpond-go/millpond/health"
	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/pondclient"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

// ErrClosed is the error of a client or subscriber that has been closed.
var ErrClosed = link.ErrClosed

// Config is one broker or cluster, and what its publishers and subscribers share.
type Config struct {
	Connection amqp.ConnectionConfig
	// FailoverURLs are other nodes of the cluster, tried in turn with Connection.AmqpURI.
	FailoverURLs []string
	// ManagementURL, if set, is the root of the management API, through which broker policies are checked.
	ManagementURL string
	// Scheme names the tiers, the DLQs and the ladder.
	Scheme topology.Scheme
	// OnOutcome, if set, hears what became of each delivery.
	OnOutcome func(delivery.Outcome)
	// Logger hears of faults in the transport. Nil means slog.Default().
	Logger *slog.Logger
}

// Client holds the connections to one broker: one to declare on, one to publish on, and one
// for each subscriber. They are apart because a memory alarm blocks any that publishes.
type Client struct {
	config    Config
	pond      pondclient.Hooks
	dial      link.Config
	frameSize int
	control   *link.Link
	publish   *link.Link
	// backlog reads backlog queues. To read one that has no leader costs the whole connection.
	backlog  *link.Link
	sender   *confirm.Sender
	declarer *declarer
	policies *policyGuard
	pauses   *pauseWatcher
	group    *scheduler.Group
	bypasses bypasses
	openCtx  context.Context // ends at Close
	end      context.CancelFunc

	connections sync.Map // of the subscribers that have one
}

// Connect returns a connected client, or what is wrong with the config, URL or login.
// No error holds the password.
func Connect(config Config) (*Client, error) {
	if err := config.Scheme.Validate(); err != nil {
		return nil, fmt.Errorf("Scheme.%w", err)
	}
	config.Logger = cmp.Or(config.Logger, slog.Default())
	dial, err := config.dialConfig()
	if err != nil {
		return nil, err
	}
	control, err := link.Open(dial, "declare")
	if err != nil {
		return nil, err
	}
	c := &Client{
		config: config, dial: dial, control: control, publish: link.New(dial, "publish"), backlog: link.New(dial, "backlog"),
	}
	c.openCtx, c.end = context.WithCancel(context.Background())
	c.group = scheduler.NewGroup(c.openCtx)
	c.bypasses.link, c.bypasses.logger = c.publish, config.Logger
	c.sender = confirm.NewSender(c.publish)
	c.declarer = newDeclarer(c.openCtx, control, config.Scheme)
	c.pauses = newPauseWatcher(c)
	c.frameSize = control.FrameSize()
	if err := c.startPolicyGuard(); err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

func (c Config) dialConfig() (link.Config, error) {
	connection := c.Connection
	if connection.AmqpURI == "" {
		return link.Config{}, errors.New("Connection.AmqpURI is empty; give a URL such as amqp://user:password@host:5672/")
	}
	dial := link.Config{URLs: append([]string{connection.AmqpURI}, c.FailoverURLs...), Logger: c.Logger}
	if connection.AmqpConfig != nil {
		dial.AMQP = *connection.AmqpConfig
	}
	if connection.TLSConfig != nil && dial.AMQP.TLSClientConfig != nil {
		return link.Config{}, errors.New("both Connection.TLSConfig and Connection.AmqpConfig.TLSClientConfig are set; keep one")
	}
	dial.AMQP.TLSClientConfig = cmp.Or(connection.TLSConfig, dial.AMQP.TLSClientConfig)
	if r := connection.Reconnect; r != nil {
		dial.Backoff = backoff.ExponentialBackOff{
			InitialInterval: r.BackoffInitialInterval, RandomizationFactor: r.BackoffRandomizationFactor,
			Multiplier: r.BackoffMultiplier, MaxInterval: r.BackoffMaxInterval,
		}
	}
	return dial, nil
}

// JoinPond is for package millpond alone, which calls it before it uses the client.
func (c *Client) JoinPond(hooks pondclient.Hooks) pondclient.Methods {
	c.pond = hooks
	return pondclient.Methods{Adapt: c.adapt, Adopt: c.adopt, Drain: c.drain, VHost: c.control.VHost}
}

// Health returns the state of the client's connection and of its subscribers' subscriptions.
func (c *Client) Health() health.Report {
	return health.Report{Connected: !c.group.Draining() && c.control.Connected(), Subscriptions: c.pauses.explain(c.group.Health())}
}

// drain closes every subscriber, which waits for their running handlers. Publishers go on working.
func (c *Client) drain() {
	c.group.Drain()
	var closing sync.WaitGroup
	for connection := range c.connections.Range {
		closing.Go(connection.(*consumeConnection).close)
	}
	closing.Wait()
}

// Close closes every subscriber, which waits for their running handlers, and then the connections.
// A publish still under way fails.
func (c *Client) Close() error {
	c.drain()
	c.end()
	var closing sync.WaitGroup
	closing.Go(c.publish.Close)
	closing.Go(c.backlog.Close)
	closing.Go(c.control.Close)
	closing.Go(c.policies.close)
	closing.Wait()
	return nil
}
