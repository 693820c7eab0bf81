// Package scene fills a real broker with dead letters and serves a console on it, for tests.
package scene

import (
	"cmp"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/topology"
)

// Scheme names the scene's queues.
var Scheme topology.Scheme

// Scene is a vhost and a client on it.
type Scene struct {
	URL     string
	Client  *deadletter.Client
	Channel *amqp091.Channel

	t testing.TB
}

// New makes a vhost with the given work queues and their DLQs.
func New(t testing.TB, queues ...string) *Scene {
	t.Helper()
	s := &Scene{URL: testenv.AMQPURL(t), t: t}
	s.Channel = testenv.Channel(t, s.URL)
	require.NoError(t, s.Channel.Confirm(false))
	for _, queue := range queues {
		s.Declare(topology.Queue{Name: queue})
		s.Declare(Scheme.DLQ(queue))
	}
	s.Connect(deadletter.Config{URL: s.URL, ManagementURL: testenv.ManagementURL(t)})
	return s
}

// Declare declares a durable queue.
func (s *Scene) Declare(queue topology.Queue) {
	s.t.Helper()
	_, err := s.Channel.QueueDeclare(queue.Name, true, false, false, false, queue.Arguments)
	require.NoError(s.t, err)
}

// Fill publishes n messages to a queue, and waits until all are confirmed.
func (s *Scene) Fill(queue string, n int, each func(i int) amqp091.Publishing) {
	s.t.Helper()
	confirms := make([]*amqp091.DeferredConfirmation, n)
	for i := range n {
		var err error
		confirms[i], err = s.Channel.PublishWithDeferredConfirm("", queue, false, false, each(i))
		require.NoError(s.t, err)
	}
	for _, confirm := range confirms {
		require.True(s.t, confirm.Wait())
	}
}

// Parked is a parked message. An empty UUID is made up.
type Parked struct {
	UUID, Handler, Reason, Body string
	Headers                     amqp091.Table
	Age                         time.Duration
	// Retries is 2 if it is zero.
	Retries int
}

// Park puts n messages in a work queue's DLQ, as a pond would.
func (s *Scene) Park(queue string, n int, each func(i int) Parked) {
	s.t.Helper()
	s.Fill(Scheme.DLQ(queue).Name, n, func(i int) amqp091.Publishing {
		parked := each(i)
		at := time.Now().Add(-parked.Age)
		record := delivery.Record{
			Queue: queue, Topic: queue, Handler: parked.Handler, Reason: parked.Reason,
			Retries: cmp.Or(parked.Retries, 2), LastFailed: at, Parked: at,
		}
		for before := record.Retries; before >= 0; before-- {
			record.History = append(record.History, delivery.Failure{At: at.Add(-time.Duration(before) * 10 * time.Second), Error: parked.Reason})
		}
		record.FirstFailed = record.History[0].At
		if parked.UUID == "" {
			parked.UUID = uuid.New().String()
		}
		p := wire.Copy(amqp091.Delivery{RoutingKey: queue, Headers: parked.Headers, Body: []byte(parked.Body)}, record)
		p.Headers[amqp.DefaultMessageUUIDHeaderKey] = parked.UUID
		return p
	})
}

// Wait puts n retries in a work queue's tier of one hour.
func (s *Scene) Wait(queue string, n int, reason func(i int) string) {
	s.t.Helper()
	tier := Scheme.Tier(queue, time.Hour, 0)
	s.Declare(tier)
	s.Fill(tier.Name, n, func(i int) amqp091.Publishing {
		now := time.Now()
		record := delivery.Record{
			Queue: queue, Retries: 1, FirstFailed: now, LastFailed: now, Due: now.Add(time.Hour),
			History: []delivery.Failure{{At: now, Error: reason(i)}},
		}
		return wire.Copy(amqp091.Delivery{RoutingKey: queue, MessageId: uuid.New().String()}, record)
	})
}

// AwaitDepth waits until a queue has n ready messages.
func (s *Scene) AwaitDepth(queue string, n int) {
	s.t.Helper()
	require.Eventually(s.t, func() bool { return testenv.Depth(s.t, s.URL, queue) == n }, testpond.Patience, 5*testpond.Tick, "%d in %s", n, queue)
}

// Connect gives the scene another client.
func (s *Scene) Connect(config deadletter.Config) {
	s.t.Helper()
	client, err := deadletter.Open(config)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { require.NoError(s.t, client.Close()) })
	s.Client = client
}

// Console returns a console on the scene's client.
func (s *Scene) Console(config console.Config) *console.Console {
	s.t.Helper()
	config.Logger = slog.New(slog.DiscardHandler)
	c, err := console.New(s.Client, config)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { require.NoError(s.t, c.Close()) })
	return c
}

// Serve mounts a console under a prefix, and returns its URL.
func (s *Scene) Serve(config console.Config) string { return s.Mount(s.Console(config)) }

// Mount serves a handler under a prefix, and returns its URL.
func (s *Scene) Mount(handler http.Handler) string {
	mux := http.NewServeMux()
	mux.Handle("/admin/pond/", http.StripPrefix("/admin/pond", handler))
	server := httptest.NewServer(mux)
	s.t.Cleanup(server.Close)
	return server.URL + "/admin/pond/"
}
