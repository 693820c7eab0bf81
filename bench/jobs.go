package main

import (
	"fmt"
	"time"
)

var wholeJob = work{messages: 60_000, size: 256, concurrency: 256, handlerTime: 5 * time.Millisecond, failEvery: 10, dedup: true}

func mainJobs() []job {
	pond := ours(viaPond, inRedis)
	againstPlain := func(w work) []contender {
		return []contender{w.drains("millpond", pond), w.drains("plain, Redis pool 20", plain(goRedis(20))), w.drains("plain, Redis pool 256", plain(goRedis(256))),
			w.drains("plain, rueidis", plain(withRueidis(0))), w.drains("plain, rueidis, flush delay 20 µs", plain(withRueidis(20*time.Microsecond)))}
	}
	serial := wholeJob.with(func(w *work) { w.messages = 150 })
	noFailures := wholeJob.with(func(w *work) { w.failEvery = 0 })
	empty := work{messages: 100_000, size: 256, concurrency: 500}
	allFail := wholeJob.with(func(w *work) { w.failEvery, w.messages = 1, 20_000 })
	inTables := noFailures.with(func(w *work) { w.messages = 20_000 })
	batches := publishing{messages: 50_000, size: 256, goroutines: 1, batch: 100}
	fewBatches := publishing{messages: 3000, size: 256, goroutines: 1, batch: 100}
	crowd := publishing{messages: 50_000, size: 256, goroutines: 256, batch: 1}

	return []job{
		race("main/whole job: Redis dedup, 5 ms handler, 10% fail once", append(againstPlain(wholeJob),
			wholeJob.drains("stock tuned, 64 handlers", stockWith(64, 16, handMadeTier)),
			wholeJob.drains("stock tuned, 256 handlers", stockWith(256, 4, handMadeTier)),
			serial.drains("stock", stockWith(1, 1, asDocumented)))...),
		race("main/no failures", againstPlain(noFailures)...),
		race("main/empty handler, no dedup", empty.drains("millpond", pond), empty.drains("bare consumer", bare),
			empty.drains("stock, prefetch 256", stockWith(1, 256, asDocumented)),
			empty.drains("stock, prefetch 2000", stockWith(1, 2000, asDocumented))),
		race("main/every message fails once", againstPlain(allFail)...),
		race("main/publish batches of 100", batches.by("millpond", ourPublisher), fewBatches.by("stock", stockPool(1))),
		race("main/publish from 256 goroutines", crowd.by("millpond", ourPublisher),
			crowd.by("stock, pool of 64", stockPool(64)), crowd.by("stock, pool of 256", stockPool(256))),
		{"main/lateness of a 1 s tier at 200 msg/s", lateness(false)},
		{"main/lateness of the ladder at 200 msg/s, delays up to 3 s", lateness(true)},
		{"main/heap while retries wait", heapWhileWaiting},
		race("main/DLQ replay", replays("millpond", 30_000, ourReplay), replays("get, publish, confirm, ack", 2000, replayLoop)),
		race("main/Postgres dedup", inTables.drains("millpond", ours(viaPond, inPostgres)),
			inTables.drains("one statement per step", plain(statementPerStep))),
	}
}

// latencyJobs are those in which round trips set the rate.
func latencyJobs() []job {
	oneHandler := work{messages: 20_000, size: 256, concurrency: 1, prefetchCount: 256, failEvery: 10, dedup: true}
	// One handler that waits for a distant store at each step gets a shorter backlog. It still
	// runs for seconds, so the last retry's wait weighs on it no more than on Millpond.
	shorter := func(w work) work {
		if w.distantStores && w.concurrency == 1 {
			w.messages = 1500
		}
		return w
	}
	inRedisRace := func(name string, w work) job {
		return race(name, w.drains("millpond", ours(viaPond, inRedis)),
			shorter(w).drains("plain, Redis pool 256", plain(goRedis(256))), shorter(w).drains("plain, rueidis", plain(withRueidis(0))))
	}

	jobs := []job{
		inRedisRace("main/latency: one handler, loopback, prefetch 256", oneHandler),
		{"main/latency: the delay proxy's own round trip", proxyRoundTrip},
	}
	for _, distantBroker := range []bool{false, true} {
		w := oneHandler.with(func(w *work) { w.distantStores, w.distantBroker = true, distantBroker })
		name := func(store, handlers string) string {
			if distantBroker {
				store += " and broker"
			}
			return fmt.Sprintf("main/latency: %s 1 ms away, %s", store, handlers)
		}
		inbox := shorter(w)
		jobs = append(jobs,
			inRedisRace(name("Redis", "one handler, prefetch 256"), w),
			inRedisRace(name("Redis", "one handler, prefetch 16"), w.with(func(w *work) { w.prefetchCount, w.messages = 16, 8000 })),
			inRedisRace(name("Redis", "16 handlers of 1 ms, prefetch 256"), w.with(func(w *work) {
				w.concurrency, w.handlerTime, w.messages = 16, time.Millisecond, 24_000
			})),
			race(name("Postgres store", "one handler, prefetch 256"),
				w.drains("millpond", ours(viaPond, inPostgres)), shorter(w).drains("one statement per step", plain(statementPerStep))),
			race(name("Postgres inbox", "one handler that writes a row"),
				inbox.drains("millpond", ours(viaPondWriting, inInbox)), inbox.drains("hand-written inbox", plain(plainInbox(writeEffect)))),
			race(name("Postgres inbox", "one handler with no statement"),
				inbox.drains("millpond", ours(viaPond, inInbox)), inbox.drains("hand-written inbox", plain(plainInbox()))))
	}
	return jobs
}

func wideJobs() []job {
	var jobs []job
	for _, concurrency := range []int{1, 512} {
		// An empty handler shows the most of Millpond's own cost.
		w := work{messages: 30_000, size: 100, concurrency: concurrency, failEvery: 10, dedup: true}
		if concurrency == 1 {
			w.messages = 3000
		}
		contenders := []contender{
			w.drains("pond", ours(viaPond, inRedis)),
			w.drains("plain", plain(goRedis(0))),
			w.drains("middlewares alone", ours(viaMiddlewares, inRedis)),
			w.drains("cqrs", ours(viaCQRS, inRedis)),
			w.drains("memory store", ours(viaPond, inMemory)),
			w.drains("Redis store with no batch methods", ours(viaPond, withoutBatches(inRedis))),
			w.drains("Postgres store", ours(viaPond, inPostgres)),
			w.drains("Postgres inbox", ours(viaPond, inInbox)),
		}
		if concurrency == 1 {
			contenders = append(contenders, w.drains("stock subscriber", ours(viaStockSubscriber, inRedis)))
		}
		jobs = append(jobs, race(fmt.Sprintf("wide/interfaces at concurrency %d", concurrency), contenders...))

		p := publishing{messages: w.messages, size: 100, goroutines: concurrency, batch: 1}
		later := p
		later.delay = 500 * time.Millisecond
		jobs = append(jobs, race(fmt.Sprintf("wide/publish at concurrency %d", concurrency),
			p.by("millpond", ourPublisher), p.by("stock", stockPool(min(concurrency, 64))), later.by("delayed", ourPublisher)))
	}
	for _, size := range []int{10_000, 1_000_000} {
		w := work{messages: min(20_000, 400_000_000/size), size: size, concurrency: 32, failEvery: 10, dedup: true}
		p := publishing{messages: w.messages, size: size, goroutines: 32, batch: 1}
		jobs = append(jobs,
			race(fmt.Sprintf("wide/bodies of %d bytes", size), w.drains("millpond", ours(viaPond, inRedis)), w.drains("plain", plain(goRedis(0)))),
			race(fmt.Sprintf("wide/publish bodies of %d bytes", size), p.by("millpond", ourPublisher), p.by("stock", stockPool(32))))
	}
	for _, parked := range []int{1000, 100_000} {
		jobs = append(jobs,
			job{fmt.Sprintf("wide/CLI with %d parked", parked), commands(parked)},
			job{fmt.Sprintf("wide/console with %d parked", parked), pages(parked)})
	}
	return append(jobs, job{"wide/start-up with 1 handler", startUp(1)}, job{"wide/start-up with 200 handlers", startUp(200)})
}
