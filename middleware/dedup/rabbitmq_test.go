package dedup_test

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

const patience, poll = time.Minute, 10 * time.Millisecond

// site is a vhost and a Redis that routers share. It tallies their outcomes.
type site struct {
	t                         *testing.T
	amqpURL, redisURL, prefix string
	orders, next              string // queues
	backoff                   retry.Backoff
	lease                     time.Duration
	publisher                 message.Publisher // of outputs; nil means the pond's

	mu       sync.Mutex
	outcomes tally
}

type tally map[delivery.Kind]int

func newSite(t *testing.T) *site {
	t.Parallel()
	return siteAt(t, testenv.AMQPURL(t), testenv.RedisURL(t), testenv.Name(t))
}

func siteAt(t *testing.T, amqpURL, redisURL, name string) *site {
	return &site{
		t: t, amqpURL: amqpURL, redisURL: redisURL, prefix: name, orders: name + "_orders", next: name + "_next",
		backoff: retry.Steps(50 * time.Millisecond), outcomes: tally{},
	}
}

// serve runs a router of its own with one handler, whose outputs go to s.next.
func (s *site) serve(queue string, handler message.HandlerFunc) message.Publisher {
	options, err := redis.ParseURL(s.redisURL)
	require.NoError(s.t, err)
	rdb := redis.NewClient(options)
	s.t.Cleanup(func() { rdb.Close() })
	pond, err := millpond.New(millpond.Config{
		AMQP: amqp.NewDurableQueueConfig(s.amqpURL),
		Default: millpond.Policy{
			Retry: retry.Config{Backoff: s.backoff},
			Dedup: dedup.Config{Store: redisstore.New(rdb).WithPrefix(s.prefix), Lease: s.lease},
		},
		Logger: slog.New(slog.DiscardHandler),
		OnOutcome: func(outcome delivery.Outcome) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.outcomes[outcome.Kind]++
		},
	})
	require.NoError(s.t, err)
	s.t.Cleanup(func() { assert.NoError(s.t, pond.Close()) })
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 4})
	require.NoError(s.t, err)
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	require.NoError(s.t, err)
	router.AddMiddleware(pond.Middleware, middleware.CorrelationID)
	router.AddHandler(queue, queue, sub, s.next, cmp.Or(s.publisher, pond.Publisher()), handler)
	go func() { assert.NoError(s.t, router.Run(context.Background())) }()
	s.t.Cleanup(func() { assert.NoError(s.t, router.Close()) })
	select {
	case <-router.Running():
	case <-time.After(patience):
		s.t.Fatal("the router did not start")
	}
	return pond.Publisher()
}

// send publishes each payload with a UUID made of it, all in one flow.
func (s *site) send(queue string, payloads ...string) {
	channel := testenv.Channel(s.t, s.amqpURL)
	_, err := channel.QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(s.t, err)
	for _, payload := range payloads {
		require.NoError(s.t, channel.Publish("", queue, false, false, amqp091.Publishing{
			Headers: amqp091.Table{amqp.DefaultMessageUUIDHeaderKey: "id-" + payload, "correlation_id": "flow"},
			Body:    []byte(payload),
		}))
	}
}

func (s *site) tally() tally {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.outcomes)
}

// await waits for exactly these outcomes, and any number of put-offs.
func (s *site) await(want tally) {
	s.t.Helper()
	require.EventuallyWithT(s.t, func(c *assert.CollectT) {
		got := s.tally()
		delete(got, delivery.PutOff)
		assert.Equal(c, want, got)
	}, patience, poll)
}

func (s *site) awaitPutOffs(n int) {
	s.t.Helper()
	require.Eventually(s.t, func() bool { return s.tally()[delivery.PutOff] >= n }, patience, poll)
}

// failFirst fails the first n calls, and counts them all.
func failFirst(n int32, calls *atomic.Int32) message.HandlerFunc {
	return func(*message.Message) ([]*message.Message, error) {
		if calls.Add(1) <= n {
			return nil, errBroken
		}
		return nil, nil
	}
}

func TestAMessageThatFailsSucceedsAndIsSentAgainMakesTwoCalls(t *testing.T) {
	s := newSite(t)
	var calls atomic.Int32
	s.serve(s.orders, failFirst(1, &calls))
	s.send(s.orders, "a")
	s.await(tally{delivery.Retried: 1, delivery.Handled: 1})
	s.send(s.orders, "a")
	s.await(tally{delivery.Retried: 1, delivery.Handled: 1, delivery.Duplicate: 1})
	require.EqualValues(t, 2, calls.Load())
}

func TestOneMessageAtTwoRoutersRunsOnceEvenPastItsLease(t *testing.T) {
	s := newSite(t)
	s.lease = 3 * time.Second
	var calls atomic.Int32
	finish := make(chan struct{})
	for range 2 {
		s.serve(s.orders, func(msg *message.Message) ([]*message.Message, error) {
			calls.Add(1)
			select {
			case <-finish:
			case <-t.Context().Done():
			}
			return nil, nil
		})
	}
	s.send(s.orders, "a", "a")
	s.awaitPutOffs(5) // a second apart, so the first lease is over
	close(finish)
	s.await(tally{delivery.Handled: 1, delivery.Duplicate: 1})
	require.EqualValues(t, 1, calls.Load())
}

func TestOneMessageInTwoQueuesIsHandledOnceInEach(t *testing.T) {
	s := newSite(t)
	var first, second atomic.Int32
	s.serve(s.orders, failFirst(0, &first))
	s.serve(s.next, failFirst(0, &second))
	s.send(s.orders, "a", "a")
	s.send(s.next, "a", "a")
	s.await(tally{delivery.Handled: 2, delivery.Duplicate: 2})
	require.Equal(t, []int32{1, 1}, []int32{first.Load(), second.Load()})
}

func TestAResendIsHandledOnceWhileSiblingsOfOneFlowAreAllHandled(t *testing.T) {
	s := newSite(t)
	seen := make(chan string, 4)
	s.serve(s.orders, func(msg *message.Message) ([]*message.Message, error) {
		seen <- string(msg.Payload)
		return nil, nil
	})
	s.send(s.orders, "reserve", "charge", "reserve", "ship")
	s.await(tally{delivery.Handled: 3, delivery.Duplicate: 1})
	require.ElementsMatch(t, []string{"reserve", "charge", "ship"}, []string{<-seen, <-seen, <-seen})
}

const (
	doomedSiteVar = "DEDUP_TEST_DOOMED_SITE"
	doomedLease   = 3 * time.Second
)

func TestAKilledWorkersMessageRunsAgainAfterTheLease(t *testing.T) {
	if name := os.Getenv(doomedSiteVar); name != "" {
		s := siteAt(t, os.Getenv("AMQP_URL"), os.Getenv("REDIS_URL"), name)
		s.lease = doomedLease
		s.serve(s.orders, func(msg *message.Message) ([]*message.Message, error) {
			self, _ := os.FindProcess(os.Getpid())
			assert.NoError(t, self.Kill())
			return awaitCancel(msg)
		})
		s.await(tally{delivery.Handled: 1})
		return
	}
	s := newSite(t)
	s.send(s.orders, "a")
	worker := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	worker.Env = append(os.Environ(), doomedSiteVar+"="+s.prefix, "AMQP_URL="+s.amqpURL)
	started := time.Now()
	output, err := worker.CombinedOutput()
	require.EqualError(t, err, "signal: killed", string(output))

	s.serve(s.orders, func(*message.Message) ([]*message.Message, error) {
		assert.Greater(t, time.Since(started), doomedLease)
		return nil, nil
	})
	s.await(tally{delivery.Handled: 1})
}

func TestAParkedMessageThatIsReplayedInsideTheWindowRuns(t *testing.T) {
	s := newSite(t)
	s.backoff = retry.Never
	s.serve(s.orders, failFirst(1, new(atomic.Int32)))
	s.send(s.orders, "a")
	parked := testenv.Take(t, s.amqpURL, s.orders+".dlq")
	replay := amqp091.Publishing{Headers: parked.Headers, Body: parked.Body}
	require.NoError(t, testenv.Channel(t, s.amqpURL).Publish("", s.orders, false, false, replay))
	s.await(tally{delivery.Parked: 1, delivery.Handled: 1})
}

func TestAStoreOutageLosesNothingParksNothingAndSpendsNoRetry(t *testing.T) {
	const messages = 200
	s := newSite(t)
	proxy := testenv.NewProxy(t, s.redisURL)
	s.redisURL, s.backoff = proxy.URL(), retry.Never
	var calls atomic.Int32
	s.serve(s.orders, failFirst(0, &calls))
	s.send(s.orders, "before")
	s.await(tally{delivery.Handled: 1})

	proxy.Refuse()
	proxy.Cut()
	var payloads []string
	for i := range messages {
		payloads = append(payloads, fmt.Sprint(i))
	}
	s.send(s.orders, payloads...)
	s.await(tally{delivery.Handled: 1, delivery.Paused: 1})
	// At the most, it has fetched a window of four times the concurrency.
	require.Eventually(t, func() bool { return testenv.Depth(t, s.amqpURL, s.orders) >= messages-16 }, patience, poll)
	require.EqualValues(t, 1, calls.Load())
	proxy.Restore()
	s.await(tally{delivery.Handled: 1 + messages, delivery.Paused: 1, delivery.Resumed: 1})
}

func TestTwoEqualOutputsOfOneRunStayDistinct(t *testing.T) {
	s := newSite(t)
	s.serve(s.next, succeed)
	s.serve(s.orders, func(*message.Message) ([]*message.Message, error) {
		return []*message.Message{newMessage(uuid.New().String(), "line"), newMessage(uuid.New().String(), "line")}, nil
	})
	s.send(s.orders, "a")
	s.await(tally{delivery.Handled: 3})
}

// unsure delivers its first batch, and reports a failure all the same.
type unsure struct {
	message.Publisher
	calls atomic.Int32
}

func (u *unsure) Publish(topic string, messages ...*message.Message) error {
	if err := u.Publisher.Publish(topic, messages...); err != nil || u.calls.Add(1) > 1 {
		return err
	}
	return errBroken
}

func TestARerunsReturnedOutputsMatchTheFirstRuns(t *testing.T) {
	s := newSite(t)
	var lines atomic.Int32
	s.publisher = &unsure{Publisher: s.serve(s.next, failFirst(0, &lines))}
	s.serve(s.orders, func(*message.Message) ([]*message.Message, error) {
		return []*message.Message{newMessage(uuid.New().String(), "line"), newMessage(uuid.New().String(), "line")}, nil
	})
	s.send(s.orders, "a")
	s.await(tally{delivery.Retried: 1, delivery.Handled: 3, delivery.Duplicate: 2})
	require.EqualValues(t, 2, lines.Load())
}

func TestWhatAHandlerPublishesByItselfIsADuplicateOnlyUnderOneID(t *testing.T) {
	for name, c := range map[string]struct {
		id         func(user string) string
		duplicates int
	}{
		"fresh IDs":     {id: func(string) string { return uuid.New().String() }},
		"no ID":         {id: func(string) string { return "" }},
		"one for each":  {id: func(user string) string { return "mail-" + user }, duplicates: 1},
		"one for every": {id: func(string) string { return "mail" }, duplicates: 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			var runs atomic.Int32
			pub := s.serve(s.next, succeed)
			s.serve(s.orders, func(msg *message.Message) ([]*message.Message, error) {
				for _, user := range [][]string{{"ann", "bob"}, {"bob", "cy", "di"}}[retry.Count(msg.Context())] {
					mail := newMessage(c.id(user), "welcome", "correlation_id", "flow", "to", user)
					mail.SetContext(msg.Context())
					assert.NoError(t, pub.Publish(s.next, mail))
				}
				return failFirst(1, &runs)(msg)
			})
			s.send(s.orders, "a")
			want := tally{delivery.Retried: 1, delivery.Handled: 6 - c.duplicates}
			if c.duplicates > 0 {
				want[delivery.Duplicate] = c.duplicates
			}
			s.await(want)
		})
	}
}

func TestTheDefaultKeyDropsNoRealWork(t *testing.T) {
	inFlow := func(id, body string) amqp091.Publishing {
		return amqp091.Publishing{Headers: amqp091.Table{amqp.DefaultMessageUUIDHeaderKey: id, "correlation_id": "flow"}, Body: []byte(body)}
	}
	forOrder := func(order int32) amqp091.Publishing {
		return amqp091.Publishing{CorrelationId: "flow", Headers: amqp091.Table{"order_id": order}}
	}
	withConstantID := func(body string) amqp091.Publishing { return amqp091.Publishing{MessageId: "1", Body: []byte(body)} }
	for name, messages := range map[string][]amqp091.Publishing{
		"on, off, on":             {inFlow("1", "on"), inFlow("2", "off"), inFlow("3", "on")},
		"only a header differs":   {forOrder(1), forOrder(2), forOrder(3)},
		"one constant message ID": {withConstantID("a"), withConstantID("b"), withConstantID("c")},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.serve(s.orders, succeed)
			channel := testenv.Channel(t, s.amqpURL)
			for _, msg := range append(messages, messages[0]) {
				require.NoError(t, channel.Publish("", s.orders, false, false, msg))
			}
			s.await(tally{delivery.Handled: 3, delivery.Duplicate: 1})
		})
	}
}
