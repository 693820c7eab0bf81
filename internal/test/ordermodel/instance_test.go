package ordermodel

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/amqpconfig"
	"github.com/millpond-go/millpond/internal/policies"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/retry"
)

const (
	handlerName  = "handler"
	lostAfter    = 30 * time.Second
	drainTimeout = 10 * time.Second
)

// instance is one process. A dead one goes on until it has been closed, but has no effect on anything.
type instance struct {
	*world
	name       string
	policies   *policies.Set
	subscriber *scheduler.Subscriber
	stop       context.CancelFunc

	// The world's lock guards the rest.
	channel                         *channel
	dead                            bool
	losesAnswer                     bool // of the order store, once
	dedupDelay                      time.Duration
	storeDownUntil, brokerDownUntil time.Time
}

// start runs an instance, and another in its place when it has ended. It needs the lock.
func (w *world) start(place int) {
	w.started++
	in := &instance{world: w, name: fmt.Sprint("#", w.started)}
	policy := millpond.Policy{
		Order: order.Config{Key: order.ByHeader("key"), Store: orderStore{in}, LostAfter: lostAfter},
		Retry: retry.Config{Backoff: retry.Steps(100*ms, time.Second, 2*time.Second)},
		Brake: brake.Config{Failures: brake.Never},
	}
	if w.continues {
		policy.Order.WhenParked = order.Continue
	}
	if w.inPlace {
		policy.Retry.Wait = retry.InPlace
	}
	if w.limited {
		policy.Limit.Rate = limit.Per(50, time.Second)
	}
	if w.dedups {
		policy.Dedup = dedup.Config{Store: dedupStore{w.claims, in}, Lease: 6 * time.Second}
	}
	config := millpond.Config{Default: policy, Logger: slog.New(slog.DiscardHandler), OnOutcome: in.outcome}
	if w.named {
		config.Default, config.Handlers = millpond.Policy{}, map[string]millpond.Policy{handlerName: policy}
	}
	var err error
	in.policies, err = policies.New(policies.Config{AMQP: config.AMQP, OnOutcome: config.OnOutcome, Logger: config.Logger}, config.Default, config.Handlers)
	assert.NoError(w.t, err)

	settings, err := amqpconfig.Settings(amqp.NewDurableQueueConfig(""), pick(w, w.slots...), pick(w, w.prefetches...), drainTimeout)
	assert.NoError(w.t, err)
	settings.Quorum = !w.classic
	in.logf("starts with %d slots and prefetch %d", settings.Concurrency, settings.Prefetch)
	in.subscriber = scheduler.NewGroup(context.Background()).NewSubscriber(settings)
	router := message.NewDefaultRouter(watermill.NopLogger{})
	router.AddMiddleware(in.policies.Middleware)
	router.AddConsumerHandler(handlerName, queueName, in, in.handle)

	ctx, stop := context.WithCancel(context.Background())
	in.stop, w.instances[place] = stop, in
	w.running.Go(func() {
		_ = router.Run(ctx) // it fails if the instance dies before it has subscribed
		in.subscriber.Close()
		in.policies.Close()
		stop()
		time.Sleep(w.upTo(time.Second))
		defer w.lock()()
		if in.logf("has ended"); !w.over {
			w.start(place)
		}
	})
}

func (in *instance) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	p := in.policies
	sub := &scheduler.Subscription{Topic: topic, Queue: topic, OnOutcome: p.Report, PolicyOf: p.Of, Orders: p.Orders(), Logger: p.Logger()}
	return in.subscriber.Subscribe(ctx, sub, in.open, func() {})
}

func (in *instance) Close() error {
	in.subscriber.Close()
	return nil
}

// deploy stops the instance cleanly. It needs the lock.
func (in *instance) deploy() {
	in.logf("is stopped")
	in.stop()
}

// crash needs the lock.
func (in *instance) crash() {
	in.logf("CRASHES")
	in.dead, in.mayRepeat = true, true
	in.channel.lose(in.upTo(50 * ms))
	in.stop()
}

// loseChannel needs the lock.
func (in *instance) loseChannel() {
	in.logf("IS CUT OFF")
	in.mayRepeat = true
	in.channel.lose(in.upTo(pick(in.world, 0, 50*ms, 4*time.Second)))
}

// step is a point at which a fault can strike.
func (in *instance) step(name string) {
	defer in.lock()()
	if in.onStep != nil {
		in.onStep(in, name)
	}
	if !in.dead && in.fails(in.faultsPerStep) {
		in.logf("is %s", name)
		pick(in.world, in.crash, in.loseChannel)()
	}
}

func (in *instance) outcome(o millpond.Outcome) {
	defer in.lock()()
	if in.dead || o.Kind == delivery.Handled || o.Kind == delivery.Blocked {
		return
	}
	var of *job
	if o.Message != nil {
		of = in.jobOf(o.Message)
	}
	in.logf("reports %s of %v: %v", o.Kind, of, o.Err)
	if o.Kind == delivery.OrderLost {
		in.reportedLost(o.Err)
	}
}

func (in *instance) logf(format string, args ...any) {
	in.world.logf(in.name+" "+format, args...)
}
