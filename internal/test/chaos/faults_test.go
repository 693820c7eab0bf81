package chaos

import (
	"fmt"
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

// fault breaks something, and mends what Millpond cannot be expected to.
type fault struct {
	name   string
	inject func(*run)
}

func signalWorker(name string, signal syscall.Signal) fault {
	return fault{name + " of a worker", func(r *run) {
		_, owner := r.pickOwner()
		r.replaceWorker(owner, signal)
	}}
}

// freezeBriefly outlasts the owner's lease but not its connection, so nobody may take over.
var freezeBriefly = fault{"SIGSTOP of an owner, past its lease", func(r *run) {
	_, owner := r.pickOwner()
	r.workers[owner].freeze(func() { time.Sleep(3500 * time.Millisecond) })
}}

// freezePastHeartbeats wakes the owner with its deliveries in hand, once another has gone on from them.
var freezePastHeartbeats = fault{"SIGSTOP of an owner, past its heartbeats", func(r *run) {
	lane, owner := r.pickOwner()
	w := r.workers[owner]
	w.freeze(func() {
		frozen := time.Now()
		r.ledger.Froze(Freeze{w.cmd.Process.Pid, frozen})
		require.NotEqual(r.t, owner, r.awaitOwner(lane, frozen))
		r.awaitOwner(lane, time.Now().Add(time.Second))
		r.t.Logf("the owner of %s was frozen for %.1fs", lane.Queue(), time.Since(frozen).Seconds())
	})
}}

func crashServer(name string, server *testenv.Server, downtime time.Duration) fault {
	return fault{"kill -9 and restart of " + name, func(*run) {
		server.Kill()
		time.Sleep(downtime)
		server.Start()
	}}
}

// crashBroker waits until the broker has no new queue, which could come back with no leader
// and hold messages until an operator came. docs/guarantees.md describes that.
func crashBroker(broker *testenv.RabbitMQ) fault {
	crash := crashServer("RabbitMQ", broker.Server, 0)
	return fault{crash.name, func(r *run) {
		queues := -1
		require.Eventually(r.t, func() bool {
			before := queues
			queues = strings.Count(broker.Ctl("list_queues", "name"), "\n")
			return queues == before
		}, patience, quorum.SafeAge, "queues never stopped appearing")
		crash.inject(r)
	}}
}

func cutConnections(proxy *testenv.Proxy) fault {
	return fault{"cut connections", func(r *run) {
		require.Positive(r.t, proxy.Open())
		proxy.Cut()
	}}
}

// dropRepeatedly leaves the link up for less time than a slow job takes, so none that starts
// between the drops can be acked on the channel that it came by.
func dropRepeatedly(proxy *testenv.Proxy, drops int) fault {
	const upFor = SlowTime * 2 / 3
	return fault{fmt.Sprintf("%d drops of the link, %s apart, under jobs of %s", drops, upFor, SlowTime), func(r *run) {
		before := r.ledger.Progress().SlowSuccesses
		r.slowJobs.Store(true)
		defer r.slowJobs.Store(false)
		// A backlog from the last fault may keep the slow jobs waiting, so the drops go on until one has got through.
		deadline := time.Now().Add(patience)
		for n := 0; n < drops || r.ledger.Progress().SlowSuccesses == before; n++ {
			require.True(r.t, time.Now().Before(deadline), "no slow job outlasted a drop")
			time.Sleep(upFor)
			proxy.Cut()
		}
	}}
}

func stallConnections(proxy *testenv.Proxy, duration time.Duration) fault {
	return fault{"connections stalled for " + duration.String(), func(*run) {
		proxy.Stall()
		time.Sleep(duration)
		proxy.Restore()
	}}
}

// swallowTraffic drops what both sides believe that they have sent.
func swallowTraffic(proxy *testenv.Proxy) fault {
	return fault{"connections stalled, then cut", func(*run) {
		proxy.Stall()
		time.Sleep(500 * time.Millisecond)
		proxy.Cut()
		proxy.Restore()
	}}
}

// memoryAlarm also kills a worker, at the time when it holds copies that it cannot store.
func memoryAlarm(broker *testenv.RabbitMQ, duration time.Duration) fault {
	return fault{"memory alarm, with SIGKILL of a worker", func(r *run) {
		_, victim := r.pickOwner()
		broker.Ctl("set_vm_memory_high_watermark", "absolute", "1000")
		confirmed := -1
		require.Eventually(r.t, func() bool {
			before := confirmed
			confirmed = r.ledger.Progress().Confirmed
			return confirmed == before
		}, patience, duration/2, "the alarm never blocked the producer")
		r.workers[victim].stop(syscall.SIGKILL)
		broker.Ctl("set_vm_memory_high_watermark", "0.6")
		r.workers[victim] = r.startWorker()
	}}
}

// deleteEmptyTier can happen once in a run. Jobs start to use the tier only once it is gone,
// while the workers still believe in it.
func deleteEmptyTier(amqpURL string) fault {
	return fault{"deletion of an empty tier", func(r *run) {
		channel := testenv.Channel(r.t, amqpURL)
		defer channel.Close()
		for _, lane := range r.settings.Lanes {
			r.awaitQueue(amqpURL, tier(lane, RareDelay))
		}
		// On 4.2.5, deleting a tier as it starts can end all of the node's dead-lettering until a restart.
		time.Sleep(quorum.SafeAge)
		for _, lane := range r.settings.Lanes {
			dropped, err := channel.QueueDelete(tier(lane, RareDelay), false, false, false)
			require.NoError(r.t, err)
			require.Zero(r.t, dropped)
		}
		r.rareJobs.Store(true)
		for _, lane := range r.settings.Lanes {
			r.awaitQueue(amqpURL, tier(lane, RareDelay))
		}
		// Only the worker that declared it knows that it is new, so a broker crash now could lose the others' copies.
		time.Sleep(quorum.SafeAge)
	}}
}

// changePolicy swaps between plain tiers and a shorter schedule with jitter, on the ladder.
var changePolicy = fault{"policy change in a rolling restart", func(r *run) {
	if r.settings.Jitter == 0 {
		r.settings.Steps, r.settings.Jitter = newSteps, 0.5
	} else {
		r.settings.Steps, r.settings.Jitter = oldSteps, 0
	}
	for i := range r.workers {
		r.replaceWorker(i, syscall.SIGTERM)
	}
}}

func tier(lane Lane, delay time.Duration) string { return lane.Queue() + ".retry." + delay.String() }

func (r *run) awaitQueue(amqpURL, name string) {
	for deadline := time.Now().Add(patience); testenv.Depth(r.t, amqpURL, name) < 0; time.Sleep(2 * poll) {
		require.True(r.t, time.Now().Before(deadline), "queue %s was never declared", name)
	}
}
