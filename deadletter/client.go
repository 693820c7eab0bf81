package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/topology"
)

var (
	// ErrPartial comes with a result that may lack messages, because another reader held them.
	ErrPartial = errors.New("the result is partial")
	// ErrNotFound means that no matching message has an ID that was asked for.
	ErrNotFound = errors.New("no such message")
	// ErrNoManagement means that the answer needs [Config.ManagementURL].
	ErrNoManagement = errors.New("AMQP cannot list queues; name them, or give the management API's URL")
)

const connectTimeout = 15 * time.Second

// Config says where the dead letters are. Only URL is needed.
type Config struct {
	// URL is the broker's, as in amqp://user:password@host:5672/vhost.
	URL string
	// AMQP holds TLS and other connection settings.
	AMQP amqp091.Config
	// ManagementURL is the root of the management API, as in http://host:15672. It finds
	// queues and shows held messages, delivery limits and harmful policies. With no login in it, URL's is used.
	ManagementURL string
	// Scheme names the queues, as in the service's own config.
	Scheme topology.Scheme
	// Delays are tiers to look for, besides round ones, when there is no management API.
	Delays []time.Duration
	// Store, if set, is read in place of the work queues' DLQs.
	Store Store
	// NoDeliveryLimit vouches that the queues read have no delivery limit, so that looking
	// never writes to them. The management API makes it needless.
	NoDeliveryLimit bool
}

// Client works on the dead letters of one vhost. It is safe for concurrent use.
type Client struct {
	config        Config
	management    *managementAPI // nil without one
	turns         sync.Map       // queue name to chan struct{}
	missingQueues missingQueues
	recounter     recounter // for Status

	mu     sync.Mutex
	broker *broker
	closed bool
}

// broker publishes on a connection of its own, since a memory alarm blocks the acks there too.
type broker struct {
	reads, writes *link.Link
	sender        *confirm.Sender
	frameSize     int
}

// Open connects to the broker. With a Store it waits until the broker is first needed.
func Open(config Config) (*Client, error) {
	if err := config.Scheme.Validate(); err != nil {
		return nil, fmt.Errorf("naming scheme: %w", err)
	}
	c := &Client{config: config, missingQueues: missingQueues{names: map[string]absence{}}}
	c.recounter = c.newRecounter()
	if config.ManagementURL != "" {
		api, err := management.New(config.ManagementURL, config.URL, config.AMQP)
		if err != nil {
			return nil, err
		}
		c.management = &managementAPI{api}
	}
	if config.Store == nil {
		if _, err := c.connect(); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// Close disconnects. Whatever was being read returns to its queue. The Store stays open.
func (c *Client) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.recounter.close()
	if c.closed = true; c.broker != nil {
		c.broker.reads.Close()
		c.broker.writes.Close()
	}
	return nil
}

// CatchAll is the work queue whose dead letters are the messages that belong to no known queue.
func (c *Client) CatchAll() string { return cmp.Or(c.config.Scheme.Prefix, "millpond") }

func (c *Client) connect() (*broker, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, errors.New("the dead-letter client is closed")
	}
	if c.broker == nil {
		config := link.Config{URLs: []string{c.config.URL}, AMQP: c.config.AMQP, Logger: slog.New(slog.DiscardHandler)}
		reads, err := link.Open(config, "dead letters")
		if err != nil {
			return nil, err
		}
		writes := link.New(config, "replay")
		c.broker = &broker{reads: reads, writes: writes, sender: confirm.NewSender(writes), frameSize: reads.FrameSize()}
	}
	return c.broker, nil
}

// conn gives up on a broker that stays away, where the link alone would wait for ever.
func (c *Client) conn(ctx context.Context) (*amqp091.Connection, error) {
	b, err := c.connect()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	return b.reads.Conn(ctx)
}
