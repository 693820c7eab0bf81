package integration

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
	"github.com/millpond-go/millpond/topology"
)

// newLogin returns the URL of a new user who may declare what matches configure.
func newLogin(t *testing.T, brokerURL, user, configure string) string {
	t.Helper()
	return loginWith(t, brokerURL, user, permissions{Configure: configure, Write: ".*", Read: ".*"})
}

type permissions struct {
	Configure string `json:"configure"`
	Write     string `json:"write"`
	Read      string `json:"read"`
}

func loginWith(t *testing.T, brokerURL, user string, allowed permissions) string {
	t.Helper()
	testenv.Management(t, "PUT", "/users/"+user, map[string]any{"password": "s3cret", "tags": ""}, nil)
	t.Cleanup(func() { testenv.Management(t, "DELETE", "/users/"+user, nil, nil) })
	testenv.Management(t, "PUT", "/permissions/"+testenv.VHost(brokerURL)+"/"+user, allowed, nil)
	parsed, err := url.Parse(brokerURL)
	require.NoError(t, err)
	parsed.User = url.UserPassword(user, "s3cret")
	return parsed.String()
}

func TestALoginThatMayNotDeclareUsesWhatExists(t *testing.T) {
	t.Parallel()
	admin := testenv.AMQPURL(t)
	r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableQueueConfig(newLogin(t, admin, testenv.Name(t), "^$")), Default: withSteps(10*ms, time.Hour)})
	conn, err := amqp091.Dial(admin)
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, topology.Declare(conn, topology.Plan{Queues: []topology.Queue{{Name: r.Queue}}}))
	_, err = r.Subscriber(millpond.SubscriberConfig{}).Subscribe(t.Context(), r.Queue)
	assert.ErrorIs(t, err, topology.ErrMissing)
	assert.ErrorContains(t, err, "millpond topology export")

	var scheme topology.Scheme
	route, err := layout.Of(scheme).Route(20*ms, 0, topology.Destination{RoutingKey: r.Queue})
	require.NoError(t, err)
	require.NoError(t, topology.Declare(conn, topology.Join(scheme.Plan(r.Queue, []time.Duration{10 * ms, time.Hour}), layout.Of(scheme).Spine(), topology.Plan{Queues: route.Queues})))
	r.Handle(1, func(msg *message.Message) error {
		return []error{errBoom, retry.After(errBoom, 20*ms), errBoom}[retry.Count(msg.Context())]
	})
	r.Send(r.Queue, "job")
	assert.Equal(t, "job", string(testenv.Take(t, admin, r.Queue+".dlq").Body))
}

func TestAHundredReconnectsLoseNothingAndLeakNothing(t *testing.T) {
	direct := testenv.AMQPURL(t)
	proxy := testenv.NewProxy(t, direct)
	before := goleak.IgnoreCurrent()
	config := amqp.NewDurableQueueConfig(proxy.URL())
	uri, err := amqp091.ParseURI(direct)
	require.NoError(t, err)
	// The client library blanks this password after each login.
	config.Connection.AmqpConfig = &amqp091.Config{SASL: []amqp091.Authentication{uri.PlainAuth()}}
	r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps()})
	var calls testpond.Calls
	r.Handle(4, func(msg *message.Message) error {
		calls.Add(msg)
		return nil
	})

	for _, payload := range numbered(100) {
		r.Send(r.Queue, payload)
		require.Eventually(t, func() bool { return len(calls.Of(payload)) > 0 }, testpond.Patience, ms)
		proxy.Cut()
	}
	require.NoError(t, r.Router.Close())
	require.NoError(t, r.Close())

	assert.Empty(t, r.Outcomes(delivery.Parked))
	require.Eventually(t, func() bool { return proxy.Open() == 0 }, testpond.Patience, testpond.Tick)
	goleak.VerifyNone(t, before)
}

func TestFailoverUsesTheNextAddress(t *testing.T) {
	t.Parallel()
	direct := testenv.AMQPURL(t)
	first, second := testenv.NewProxy(t, direct), testenv.NewProxy(t, direct)
	r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(first.URL(), "quorum"), FailoverURLs: []string{second.URL()}, Default: withSteps(10 * ms)})
	r.Handle(1, failOnce)
	first.Refuse()
	first.Cut()

	r.Send(r.Queue, "job")
	r.Await(delivery.Handled, 1)
}

// These share one private broker, which they kill and starve in turn.
func TestBrokerFaults(t *testing.T) {
	t.Parallel()
	tlsURL, tlsConfig, tlsLines := tlsListener(t)
	broker := testenv.StartRabbitMQ(t, tlsLines...)

	t.Run("TLS", func(t *testing.T) {
		config := testpond.QueueConfig(tlsURL, "quorum")
		_, err := millpond.New(millpond.Config{AMQP: config})
		assert.ErrorContains(t, err, "certificate")

		config.Connection.TLSConfig = tlsConfig
		r := testpond.New(t, millpond.Config{AMQP: config, Default: withSteps(10 * ms)})
		r.Handle(1, failOnce)
		r.Send(r.Queue, "job")
		r.Await(delivery.Handled, 1)
	})

	t.Run("jobs near and past the consumer timeout", func(t *testing.T) { testConsumerTimeout(t, broker) })

	t.Run("killed under load, with a transient queue gone afterwards", func(t *testing.T) {
		broker.ShortenHolds() // the tier may start before its work queue does
		r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(broker.URL(), "quorum"), Default: withSteps(200 * ms)})
		r.Router.AddConsumerHandler("transient", r.Queue+"-t", r.Subscriber(millpond.SubscriberConfig{AMQP: amqp.NewNonDurablePubSubConfig(r.URL, amqp.GenerateQueueNameTopicName)}), failOnce)
		var handled sync.Map
		killed := make(chan struct{})
		r.Handle(8, func(msg *message.Message) error {
			if string(msg.Payload) == "300" {
				<-killed // keeps the run from ending first
			}
			err := failOnce(msg)
			if err == nil {
				handled.Store(string(msg.Payload), true)
			}
			return err
		})
		r.Send(r.Queue, numbered(1000)...)
		r.Await(delivery.Retried, 200)
		broker.Kill()
		close(killed)
		broker.Start()

		for _, payload := range numbered(1000) {
			require.Eventually(t, func() bool { _, ok := handled.Load(payload); return ok }, testpond.Patience, ms, payload)
		}
		r.AwaitDepth(r.Queue+"-t", 0)
		assert.Empty(t, r.Outcomes(delivery.Parked))
	})

	t.Run("a pause outlasts a kill, and an alarm keeps nobody from pausing or resuming", func(t *testing.T) { testPauseThroughFaults(t, broker) })

	t.Run("a tier that never answers holds up neither its own queue nor another", func(t *testing.T) {
		r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(broker.URL(), "classic"), Default: withSteps(50 * ms)})
		r.Router.AddConsumerHandler("other", r.Queue+"-other", r.Subscriber(millpond.SubscriberConfig{}), failOnce)
		r.Handle(100, failOnce)
		r.Send(r.Queue, "warm")
		r.Await(delivery.Handled, 1)
		tier := fmt.Sprintf("'%%2F_%s.retry.50ms'", r.Queue) // like a quorum queue with no leader
		broker.Ctl("eval", "sys:suspend("+tier+").")
		defer broker.Ctl("eval", "sys:resume("+tier+").")

		r.Send(r.Queue, numbered(300)...)
		r.Send(r.Queue+"-other", numbered(10)...)
		r.Await(delivery.Handled, 1+300+10)
	})

	t.Run("a tier and a rung that fail to start hold up no retry", func(t *testing.T) {
		var logs logBuffer
		r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(broker.URL(), "classic"), Default: withSteps(50 * ms), Logger: logs.logger()})
		// A quorum queue cannot start while another process has its name.
		broker.Ctl("eval", fmt.Sprintf(`[register(Name, spawn(timer, sleep, [infinity])) ||
			Name <- ['%%2F_%[1]s.retry.50ms', '%%2F_millpond.delay.50ms.for.%[1]s']].`, r.Queue))
		r.Handle(4, failOnce)

		r.Send(r.Queue, numbered(20)...)
		r.Await(delivery.Handled, 20)
		assert.Regexp(t, `place=\w+.retry.50ms .*cluster_not_formed`, logs.String())
		assert.Regexp(t, `place="the own rungs of \w+" .*cluster_not_formed`, logs.String())
	})

	t.Run("a backlog's consumer lasts until its copies are confirmed", func(t *testing.T) { testBacklogConsumer(t, broker) })

	t.Run("a memory alarm, then a failure, then Close", func(t *testing.T) {
		r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(broker.URL(), "quorum"), Default: withSteps(time.Hour)})
		alarmed, failing := make(chan struct{}), make(chan struct{})
		subscriber := r.Subscriber(millpond.SubscriberConfig{Concurrency: 2, DrainTimeout: time.Second})
		r.Router.AddConsumerHandler("handler", r.Queue, subscriber, func(msg *message.Message) error {
			<-alarmed
			if string(msg.Payload) == "healthy" {
				return nil
			}
			close(failing)
			return errBoom
		})
		r.Run()
		r.Send(r.Queue, "fails", "healthy")
		broker.Ctl("set_vm_memory_high_watermark", "absolute", "1MB")
		defer broker.Ctl("set_vm_memory_high_watermark", "0.6")
		impatient, err := r.NewPublisher(millpond.PublisherConfig{Timeout: 500 * ms, AllowUnroutable: true})
		require.NoError(t, err)
		require.Eventually(t, func() bool {
			err = impatient.Publish("nowhere", message.NewMessage("probe", make([]byte, 1<<20)))
			return err != nil && strings.Contains(broker.Ctl("list_connections", "state"), "blocked")
		}, testpond.Patience, testpond.Tick)
		assert.ErrorIs(t, err, rabbitmq.ErrUnconfirmed)

		close(alarmed)
		<-failing
		r.Await(delivery.Handled, 1)
		require.NoError(t, r.Router.Close(), "it must not reach the router's CloseTimeout")
		require.NoError(t, r.Close())
		assert.Empty(t, r.Outcomes(delivery.Retried))
		r.AwaitDepth(r.Queue, 1)
	})

	t.Run("under a memory alarm, a consumer starts and a login that cannot copy is refused", func(t *testing.T) {
		queue := testenv.Name(t)
		ch := testenv.Channel(t, broker.URL())
		_, err := ch.QueueDeclare(queue, true, false, false, false, nil)
		require.NoError(t, err)
		require.NoError(t, ch.Publish("", queue, false, false, amqp091.Publishing{Body: []byte("job")}))
		r := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableQueueConfig(broker.URL())})
		r.Queue = queue
		r.AwaitDepth(queue, 1)
		broker.Ctl("eval", `rabbit_auth_backend_internal:add_user(<<"reader">>, <<"s3cret">>, <<"test">>),
			rabbit_auth_backend_internal:set_permissions(<<"reader">>, <<"/">>, <<".*">>, <<"^$">>, <<".*">>, <<"test">>).`)
		broker.Ctl("set_vm_memory_high_watermark", "absolute", "1MB")
		defer broker.Ctl("set_vm_memory_high_watermark", "0.6")
		require.Eventually(t, func() bool { return strings.Contains(broker.Ctl("list_connections", "state"), "blocking") }, testpond.Patience, testpond.Tick)

		r.Handle(1, func(*message.Message) error { return nil })
		r.Await(delivery.Handled, 1)
		reader := testpond.New(t, millpond.Config{AMQP: amqp.NewDurableQueueConfig(strings.Replace(broker.URL(), "guest:guest", "reader:s3cret", 1))})
		assert.ErrorIs(t, subscribeStock(t, reader), rabbitmq.ErrPermission)
	})

	t.Run("a restart under a memory alarm is no evidence against suspects", func(t *testing.T) {
		config := millpond.Config{AMQP: testpond.QueueConfig(broker.URL(), "quorum"), Default: withSteps(10 * ms)}
		stopped, next := testpond.New(t, config), testpond.New(t, config)
		next.Queue = stopped.Queue
		suspects := topology.Scheme{}.Suspects(stopped.Queue)
		declare(t, stopped, suspects.Name, suspects.Arguments)
		lastChance := suspect(stopped)
		lastChance.Headers["millpond-suspicions"] = "4"
		ch := testenv.Channel(t, broker.URL())
		for range 5 {
			require.NoError(t, ch.Publish("", suspects.Name, false, false, lastChance))
		}
		stopped.AwaitDepth(suspects.Name, 5)

		broker.Ctl("set_vm_memory_high_watermark", "absolute", "1MB")
		require.Eventually(t, func() bool { return strings.Contains(broker.Ctl("list_connections", "state"), "blocking") }, testpond.Patience, testpond.Tick)
		stopped.Router.AddConsumerHandler("handler", stopped.Queue, stopped.Subscriber(millpond.SubscriberConfig{DrainTimeout: ms}), failOnce)
		stopped.Run()
		require.Eventually(t, func() bool { return strings.Contains(broker.Ctl("list_connections", "state"), "blocked") }, testpond.Patience, testpond.Tick)
		require.NoError(t, stopped.Close())
		broker.Ctl("set_vm_memory_high_watermark", "0.6")

		next.Handle(1, failOnce)
		next.Await(delivery.Handled, 5)
		assert.Empty(t, next.Outcomes(delivery.Parked))
	})
}

// tlsListener borrows httptest's certificate for 127.0.0.1.
func tlsListener(t *testing.T) (url string, client *tls.Config, brokerConfig []string) {
	server := httptest.NewTLSServer(nil)
	server.Close()
	key, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "broker.pem")
	require.NoError(t, os.WriteFile(file, append(
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), 0o600))
	client = &tls.Config{RootCAs: x509.NewCertPool()}
	client.RootCAs.AddCert(server.Certificate())
	address := server.Listener.Addr().(*net.TCPAddr)
	return fmt.Sprintf("amqps://guest:guest@%s/", address), client, strings.Split(fmt.Sprintf(
		"listeners.ssl.1 = %s\nssl_options.certfile = %s\nssl_options.keyfile = %[2]s\nssl_options.verify = verify_none", address, file), "\n")
}
