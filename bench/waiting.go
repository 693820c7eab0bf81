package main

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

// serve runs one handler under a pond with a single tier.
func serve(config millpond.Config, tier time.Duration, concurrency int, handle message.NoPublishHandlerFunc) (queue string, stop func()) {
	queue, remove := newQueue(tier)
	config.AMQP, config.Default.Retry.Backoff = direct.queueConfig(1), retry.Steps(tier)
	pond := must(millpond.New(config))
	router := message.NewDefaultRouter(nil)
	viaPond(service{pond: pond, router: router, queue: queue, handle: handle, sub: must(pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: concurrency}))})
	run(router)
	return queue, func() {
		check(router.Close())
		check(pond.Close())
		remove()
	}
}

// lateness fails 200 messages a second once each, and times each from its failure to its
// return. The first five seconds, in which queues are declared, are shown apart.
func lateness(viaLadder bool) func() {
	return func() {
		const perSecond, warmUp = 200, 5 * 200
		n := warmUp + scaled(4000)
		due, late := make([]atomic.Pointer[time.Time], n), make([]time.Duration, n)
		var returned sync.WaitGroup
		returned.Add(n)
		queue, stop := serve(millpond.Config{}, time.Second, 64, func(msg *message.Message) error {
			i := must(strconv.Atoi(msg.Metadata["n"]))
			if at := due[i].Load(); at != nil {
				late[i] = time.Since(*at)
				returned.Done()
				return nil
			}
			wait := time.Second
			if viaLadder {
				wait = 10*time.Millisecond + rand.N(3*time.Second)
			}
			due[i].Store(new(time.Now().Add(wait)))
			return retry.After(errFirstCall, wait)
		})
		defer stop()
		ticks := time.NewTicker(time.Second / perSecond)
		defer ticks.Stop()
		for _, msg := range newMessages(n, 256) {
			<-ticks.C
			go fill(queue, []*message.Message{msg})
		}
		returned.Wait()
		for i, part := range [][]time.Duration{late[warmUp:], late[:warmUp]} {
			ms := func(d time.Duration) float64 { return d.Seconds() * 1000 }
			fmt.Printf("  %-9s least %.1f ms, median %.1f ms, p99 %.1f ms, most %.1f ms late\n", []string{"running", "start-up"}[i],
				ms(slices.Min(part)), ms(percentile(part, 50)), ms(percentile(part, 99)), ms(slices.Max(part)))
		}
	}
}

func heapWhileWaiting() {
	var waiting atomic.Int64
	queue, stop := serve(millpond.Config{OnOutcome: func(o millpond.Outcome) {
		if o.Kind == delivery.Retried {
			waiting.Add(1)
		}
	}}, time.Hour, 256, func(*message.Message) error { return errFirstCall })
	defer stop()
	for _, n := range []int{scaled(20_000), scaled(200_000)} {
		fill(queue, newMessages(n-int(waiting.Load()), 256))
		await(func() bool { return waiting.Load() == int64(n) })
		runtime.GC()
		runtime.GC()
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		fmt.Printf("  %6d waiting: %.1f MB of live heap, %d goroutines\n", n, float64(memory.HeapAlloc)/1e6, runtime.NumGoroutine())
	}
}

// startUp times a router from New until every handler has subscribed, first with no queue declared.
func startUp(handlers int) func() {
	return func() {
		prefix, removePrefix := newQueue()
		defer removePrefix()
		for _, state := range []string{"first start", "restart"} {
			began := time.Now()
			pond := must(millpond.New(millpond.Config{AMQP: direct.queueConfig(1)}))
			router, sub := message.NewDefaultRouter(nil), must(pond.NewSubscriber(millpond.SubscriberConfig{}))
			router.AddMiddleware(pond.Middleware)
			for i := range handlers {
				router.AddConsumerHandler(strconv.Itoa(i), fmt.Sprint(prefix, "-", i), sub, func(*message.Message) error { return nil })
			}
			run(router)
			running := time.Now()
			check(router.Close())
			check(pond.Close())
			fmt.Printf("  %-11s %v to start, %v to close\n", state, running.Sub(began).Round(time.Millisecond), time.Since(running).Round(time.Millisecond))
		}
		ch := must(admin().Channel())
		defer ch.Close()
		for i := range handlers {
			name := fmt.Sprint(prefix, "-", i)
			must(ch.QueueDelete(name, false, false, false))
			for _, queue := range scheme.Plan(name, retry.Config{}.Tiers()).Queues {
				must(ch.QueueDelete(queue.Name, false, false, false))
			}
		}
	}
}
