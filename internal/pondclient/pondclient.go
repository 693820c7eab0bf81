// Package pondclient is what passes between a pond and its rabbitmq.Client, and is of no use to anyone else.
package pondclient

import (
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
)

// Hooks are what a client asks of its pond. A client with no pond has the zero value.
type Hooks struct {
	// PolicyOf returns a handler's middlewares, or nil. It lets their policy apply to a
	// message that a middleware in front of them fails before any message has reached them.
	PolicyOf func(handler string) message.HandlerMiddleware
	// Orders is nil if no handler is ordered by key.
	Orders *scheduler.Orders
	// Schedules returns for each delayed message the header by which it can be cancelled.
	Schedules func(vhost, topic string, delayed []*message.Message) []string
}

// Methods are what a pond asks of its client. The client's unexported methods describe them.
type Methods struct {
	Adapt func(config amqp.Config, tiers ...time.Duration) (amqp.Config, error)
	Adopt func(managed, plain message.HandlerFunc) message.HandlerFunc
	Drain func()
	// VHost returns the name of the client's virtual host.
	VHost func() string
}
