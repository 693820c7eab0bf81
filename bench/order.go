package main

import (
	"bufio"
	"fmt"
	"hash/fnv"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/message/router/plugin"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/redisorder"
	"github.com/millpond-go/millpond/middleware/retry"
)

const orderKeys = 10_000

func orderJobs() []job {
	unordered := wholeJob.with(func(w *work) { w.failEvery = 0 })
	ordered := unordered.with(func(w *work) { w.ordered = true })
	failing := ordered.with(func(w *work) { w.failEvery, w.tier, w.messages = 100, time.Second, 150_000 })
	narrow := failing.with(func(w *work) { w.messages = 10_000 })
	wide := failing.with(func(w *work) { w.messages, w.prefetchCount = 30_000, 4096 })
	jobs := []job{
		race("main/order: 10,000 keys, no failures", ordered.drains("ordered", ours(viaPond, inRedis)), unordered.drains("unordered", ours(viaPond, inRedis))),
		race("main/order: 10,000 keys, 1% fail once into a 1 s tier", failing.drains("millpond", ours(viaPond, inRedis)),
			narrow.drains("sharded workers, prefetch 1,024", sharded(withRueidis(0))), wide.drains("sharded workers, prefetch 4,096", sharded(withRueidis(0)))),
		{"main/order: other keys while some are blocked", besideBlockedKeys},
		{"main/order: hand-over", handOver},
	}
	for _, w := range []work{{messages: 100_000}, {messages: 25_000}, {messages: 10_000, handlerTime: time.Millisecond}} {
		w.size, w.concurrency, w.prefetchCount, w.dedup = 256, 1, 256, true
		jobs = append(jobs, race(fmt.Sprintf("main/order: %d behind one key, handler of %v", w.messages, w.handlerTime),
			w.drainsBehind(1), w.drains("one unordered handler", ours(viaPond, inRedis))))
	}
	many := work{messages: 50_000, size: 256}
	jobs = append(jobs, race("wide/order: 50,000 behind 10 keys", many.drainsBehind(10)), race("wide/order: 50,000 behind 100 keys", many.drainsBehind(100)))
	return jobs
}

// keyNumber spreads message numbers over the keys at random.
func keyNumber(n string) uint32 {
	hash := fnv.New32a()
	hash.Write([]byte(n))
	return hash.Sum32() % orderKeys
}

func orderBy(key order.Key) (_ order.Config, closeStore func()) {
	rdb := direct.newRedis(0)
	return order.Config{Key: key, Store: redisorder.New(rdb)}, func() { check(rdb.Close()) }
}

var byNumber = order.ByFunc(func(msg *message.Message) string { return strconv.Itoa(int(keyNumber(msg.Metadata["n"]))) })

// sharded is the usual way to keep order: each key belongs to one worker, which retries in place.
func sharded(open handWritten) consumer {
	return func(w work, queue string, handle handler) (start, stop func()) {
		conn := w.servers().dial()
		once, closeStore := open(w.servers())
		ch, shards := must(conn.Channel()), make([]chan amqp091.Delivery, w.concurrency)
		check(ch.Qos(w.prefetch(), 0, false))
		var workers sync.WaitGroup
		for i := range shards {
			shards[i] = make(chan amqp091.Delivery, min(w.prefetch(), 2048))
			workers.Go(func() {
				for d := range shards[i] {
					key := queue + ":" + d.Headers[middleware.CorrelationIDMetadataKey].(string)
					for once(key, func() error { return handle(d.Headers["n"].(string)) }) != nil {
						time.Sleep(w.tierDelay())
					}
					check(d.Ack(false))
				}
			})
		}
		start = func() {
			deliveries := must(ch.Consume(queue, "sharded", false, false, false, false, nil))
			go func() {
				for d := range deliveries {
					shards[keyNumber(d.Headers["n"].(string))%uint32(len(shards))] <- d
				}
				for _, shard := range shards {
					close(shard)
				}
			}()
		}
		return start, func() {
			check(ch.Cancel("sharded", false))
			workers.Wait()
			check(conn.Close())
			closeStore()
		}
	}
}

func withKey(messages []*message.Message, key func(i int) string) []*message.Message {
	for i, msg := range messages {
		msg.Metadata["key"] = key(i)
	}
	return messages
}

// drainsBehind times some keys' messages from the success of a first, for which all have waited.
func (w work) drainsBehind(keys int) contender {
	return contender{"ordered", func() result {
		n := scaled(w.messages)
		resumed, done := make(chan struct{}), make(chan struct{})
		resume, lastOfKey := sync.OnceFunc(func() { close(resumed) }), make([]atomic.Int64, keys)
		var handled, copies atomic.Int64
		policy, closeStore := millpond.Policy{}, func() {}
		if w.dedup {
			policy.Dedup, closeStore = inRedis(direct)
		}
		defer closeStore()
		var closeOrder func()
		policy.Order, closeOrder = orderBy(order.ByHeader("key"))
		defer closeOrder()
		config := millpond.Config{Default: policy, OnOutcome: func(o millpond.Outcome) {
			if o.Kind == delivery.Blocked {
				copies.Add(1)
			}
		}}
		wait := (5*time.Second + time.Duration(n)*200*time.Microsecond).Round(time.Second)
		queue, stop := serve(config, wait, 256, func(msg *message.Message) error {
			time.Sleep(w.handlerTime)
			number := must(strconv.Atoi(msg.Metadata["n"]))
			switch {
			case msg.Metadata["key"] == "other":
				return nil
			case number < keys && retry.Count(msg.Context()) == 0:
				return errFirstCall
			case int64(number/keys) != lastOfKey[number%keys].Add(1)-1:
				panic("out of order")
			}
			if resume(); handled.Add(1) == int64(n) {
				close(done)
			}
			return nil
		})
		defer stop()
		fill(queue, withKey(newMessages(100, w.size), func(int) string { return "other" })) // a running service knows its handler's pace
		fill(queue, withKey(newMessages(n, w.size), func(i int) string { return strconv.Itoa(i % keys) }))
		<-resumed
		r := timed(n, func() {
			select {
			case <-done:
			case <-time.After(time.Minute):
			}
		})
		r.messages = int(handled.Load())
		fmt.Printf("  %d of %d handled, after %.2f copies of each\n", r.messages, n, float64(copies.Load())/float64(n))
		return r
	}}
}

func besideBlockedKeys() {
	var waiting atomic.Int64
	var sent sync.Map
	latencies := make(chan time.Duration, 10_000)
	policy, closeStore := orderBy(order.ByHeader("key"))
	defer closeStore()
	queue, stop := serve(millpond.Config{Default: millpond.Policy{Order: policy}, OnOutcome: func(o millpond.Outcome) {
		if o.Kind == delivery.Retried || o.Kind == delivery.Blocked {
			waiting.Add(1)
		}
	}}, time.Hour, 256, func(msg *message.Message) error {
		at, healthy := sent.LoadAndDelete(msg.UUID)
		if !healthy {
			return errFirstCall
		}
		latencies <- time.Since(at.(time.Time))
		return nil
	})
	defer stop()

	measure := func(state string) {
		await(func() bool { return depth(queue) == 0 })
		time.Sleep(2 * time.Second) // for the broker to write out what it has just taken
		runtime.GC()
		runtime.GC()
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		times, ticks := make([]time.Duration, scaled(3000)), time.NewTicker(2*time.Millisecond)
		defer ticks.Stop()
		for _, msg := range withKey(newMessages(len(times), 256), func(i int) string { return fmt.Sprint("healthy-", i%1000) }) {
			<-ticks.C
			sent.Store(msg.UUID, time.Now())
			go fill(queue, []*message.Message{msg})
		}
		for i := range times {
			times[i] = <-latencies
		}
		fmt.Printf("  %-28s publish to call: median %v, p99 %v; %.1f MB of live heap\n", state,
			percentile(times, 50).Round(10*time.Microsecond), percentile(times, 99).Round(10*time.Microsecond), float64(memory.HeapAlloc)/1e6)
	}
	block := func(n int, key func(int) string) {
		want := waiting.Load() + int64(n)
		fill(queue, withKey(newMessages(n, 256), key))
		await(func() bool { return waiting.Load() >= want })
	}
	measure("none blocked")
	for _, more := range []int{scaled(20_000), scaled(80_000)} {
		block(more, func(int) string { return "one" })
		measure(fmt.Sprintf("one key with %d waiting", waiting.Load()))
	}
	block(scaled(100_000), strconv.Itoa)
	measure(fmt.Sprintf("and %d keys blocked", scaled(100_000)))
}

const ownerQueueVar = "BENCH_OWNER_QUEUE"

// serveAsOwner is a child process that prints a line for each call, until it is signalled.
func serveAsOwner(queue string) {
	policy, _ := orderBy(order.ByHeader("key"))
	pond := must(millpond.New(millpond.Config{AMQP: direct.queueConfig(1), Default: millpond.Policy{Order: policy, Retry: retry.Config{Backoff: retry.Steps(tierDelay)}}}))
	router := message.NewDefaultRouter(nil)
	router.AddPlugin(plugin.SignalsHandler)
	viaPond(service{pond: pond, router: router, queue: queue, sub: must(pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 8})), handle: func(*message.Message) error {
		time.Sleep(10 * time.Millisecond)
		fmt.Println("handled")
		return nil
	}})
	go func() {
		<-router.Running()
		fmt.Println("running")
	}()
	check(router.Run(background))
	check(pond.Close())
}

// handOver times from the signal to an owner until its standby's first call.
func handOver() {
	queue, remove := newQueue(tierDelay)
	defer remove()
	fill(queue, withKey(newMessages(50_000, 256), func(i int) string { return strconv.Itoa(i % 100) }))
	start := func() (*exec.Cmd, chan time.Time) {
		child, first := exec.Command(must(os.Executable())), make(chan time.Time, 1)
		child.Env, child.Stderr = append(os.Environ(), ownerQueueVar+"="+queue), os.Stderr
		lines, running := bufio.NewScanner(must(child.StdoutPipe())), make(chan struct{})
		check(child.Start())
		noteFirst := sync.OnceFunc(func() { first <- time.Now() })
		go func() {
			for lines.Scan() {
				if strings.HasPrefix(lines.Text(), "running") {
					close(running)
				} else {
					noteFirst()
				}
			}
		}()
		<-running
		return child, first
	}
	owner, first := start()
	<-first
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		times := make([]time.Duration, *rounds)
		for i := range times {
			standby, first := start()
			time.Sleep(time.Duration(100+137*i) * time.Millisecond) // not in step with the standby's polling
			signalled := time.Now()
			check(owner.Process.Signal(signal))
			times[i] = (<-first).Sub(signalled).Round(time.Millisecond)
			_ = owner.Wait()
			owner = standby
		}
		fmt.Printf("  %-10v median %v, most %v\n", signal, percentile(times, 50), percentile(times, 100))
	}
	check(owner.Process.Kill())
	_ = owner.Wait()
}
