package chaos

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

const (
	patience = 90 * time.Second
	poll     = 50 * time.Millisecond
)

// Every policy has more retries than a healthy job has failures.
var (
	oldSteps = []time.Duration{100 * time.Millisecond, 300 * time.Millisecond, 500 * time.Millisecond, time.Second}
	newSteps = []time.Duration{200 * time.Millisecond, 400 * time.Millisecond, 600 * time.Millisecond}
)

// plan is what a test chooses about its run.
type plan struct {
	binary                string
	amqpURLs              []string
	redisURL, postgresURL string
	queueTypes            []string // each has an unordered lane with Redis, and one with the inbox
	orderedLanes          []Lane
	workerCount           int
	jobs                  int // at least this many are confirmed
	rate                  int // jobs a second
	// alwaysSlowJobs has slow jobs meet every fault, and not only the link that keeps dropping.
	alwaysSlowJobs bool
}

// ordered returns an ordered lane of each kind.
func ordered(queueTypes ...string) (lanes []Lane) {
	for _, queueType := range queueTypes {
		for _, dedup := range []Dedup{Redis, Inbox, NoDedup} {
			lanes = append(lanes, Lane{QueueType: queueType, Dedup: dedup, Ordered: true})
		}
	}
	return lanes
}

// run is a producer, its workers and their ledger.
type run struct {
	plan
	t        *testing.T
	seed     uint64
	random   *rand.Rand
	settings Settings
	ledger   Ledger
	workers  []*worker
	broker   *testenv.RabbitMQ // nil if the run has none of its own
	rareJobs atomic.Bool
	slowJobs atomic.Bool
	injected map[string]int
	// leastInFlight is the fewest jobs that were in flight when a fault began.
	leastInFlight int
}

func newRun(t *testing.T, p plan) *run {
	r := &run{plan: p, t: t, seed: seed(t), injected: map[string]int{}}
	r.random = rand.New(rand.NewPCG(r.seed, 0))
	r.settings = Settings{
		AMQPURLs: p.amqpURLs, PostgresURL: p.postgresURL,
		RedisURL: p.redisURL, RedisPrefix: testenv.Name(t), Steps: oldSteps,
	}
	for _, queueType := range p.queueTypes {
		r.settings.Lanes = append(r.settings.Lanes, Lane{QueueType: queueType, Dedup: Redis}, Lane{QueueType: queueType, Dedup: Inbox})
	}
	r.settings.Lanes = append(r.settings.Lanes, p.orderedLanes...)
	r.createEffects()
	r.declareRungs()
	for range p.workerCount {
		r.workers = append(r.workers, r.startWorker())
	}
	return r
}

// declareRungs makes the ladder's short rungs ahead of the load, which would need over a hundred at once.
// On 4.2.5, a declare that times out on a busy node can end all of its dead-lettering until a restart.
func (r *run) declareRungs() {
	conn, err := amqp091.Dial(r.amqpURLs[0])
	require.NoError(r.t, err)
	defer conn.Close()
	scheme := layout.Of(topology.Scheme{})
	plan := scheme.Spine()
	add := func(owner string, count int) {
		rungs := scheme.Rungs(owner, 0)
		plan.Queues = append(plan.Queues, rungs[len(rungs)-count:]...)
	}
	const belowSecond, belowMinute = 18, 32
	add("", belowSecond)
	for _, lane := range r.settings.Lanes {
		if lane.Ordered {
			add(lane.Queue(), belowMinute)
		} else {
			add(lane.Queue(), belowSecond)
		}
	}
	require.NoError(r.t, topology.Declare(conn, plan))
}

func seed(t *testing.T) uint64 {
	const variable = "MILLPOND_CHAOS_SEED"
	seed := uint64(738490191)
	if text := os.Getenv(variable); text != "" {
		var err error
		seed, err = strconv.ParseUint(text, 10, 64)
		require.NoError(t, err, variable)
	}
	t.Logf("%s=%d", variable, seed)
	return seed
}

// suffer spreads the faults over the run's jobs, and returns once the producer has stopped.
func (r *run) suffer(faults ...fault) {
	start := time.Now()
	stopProducer := r.startProducer()
	for i, f := range faults {
		now := r.awaitFlow(r.jobs * (i + 1) / (len(faults) + 1))
		r.t.Logf("%5.1fs  %6d confirmed, %5d in flight: %s", time.Since(start).Seconds(), now.Confirmed, now.InFlight, f.name)
		if i == 0 || now.InFlight < r.leastInFlight {
			r.leastInFlight = now.InFlight
		}
		f.inject(r)
		r.injected[f.name]++
	}
	r.awaitFlow(r.jobs)
	stopProducer()
}

// awaitFlow waits until so many jobs are confirmed, and messages are being both published
// and handled. So no fault lands on a system that is idle, or still down from the last.
func (r *run) awaitFlow(confirmed int) Progress {
	before := r.ledger.Progress()
	confirmed = max(confirmed, before.Confirmed+2*batchSize)
	for deadline := time.Now().Add(patience); ; time.Sleep(poll) {
		now := r.ledger.Progress()
		if now.Confirmed >= confirmed && now.Calls >= before.Calls+2*batchSize && now.InFlight > 0 {
			return now
		}
		if time.Now().After(deadline) {
			r.t.Fatalf("messages stopped flowing: from %+v to %+v\n%s", before, now, r.workers[0].logTail())
		}
	}
}

// awaitOwner returns the worker that runs an ordered lane, once one has begun a call after since.
func (r *run) awaitOwner(lane Lane, since time.Time) int {
	for deadline := time.Now().Add(patience); ; time.Sleep(poll) {
		if call := r.ledger.Latest(lane); call.Started.After(since) {
			return slices.IndexFunc(r.workers, func(w *worker) bool { return w.cmd.Process.Pid == call.Worker })
		}
		if time.Now().After(deadline) {
			r.explainStall()
			r.t.Fatalf("nobody runs %s", lane.Queue())
		}
	}
}

// pickOwner returns an ordered lane and its owner. A fault in a worker that stands by would not test order.
func (r *run) pickOwner() (Lane, int) {
	lane := r.orderedLanes[r.random.IntN(len(r.orderedLanes))]
	return lane, r.awaitOwner(lane, time.Now())
}

// replaceWorker stops a worker, and starts one with the present settings in its place.
func (r *run) replaceWorker(i int, signal syscall.Signal) {
	r.workers[i].stop(signal)
	r.workers[i] = r.startWorker()
}

func (r *run) report(s Summary) {
	var faults strings.Builder
	total := 0
	for _, name := range slices.Sorted(maps.Keys(r.injected)) {
		total += r.injected[name]
		fmt.Fprintf(&faults, "\n  %2d × %s", r.injected[name], name)
	}
	r.t.Logf("\nseed              %d\n%s\nfaults injected   %d, each with at least %d messages in flight%s", r.seed, s, total, r.leastInFlight, &faults)
}

func (r *run) assertPromisesKept(s Summary) {
	for broken, ids := range map[string][]int{
		"lost": s.Lost, "early": s.Early, "parked though healthy": s.HealthyParked, "in effect more than once": s.RepeatedEffects,
	} {
		for _, id := range ids[:min(len(ids), 5)] {
			r.t.Errorf("one of %d jobs %s: %s", len(ids), broken, r.ledger.History(id))
		}
	}
	for _, id := range s.OutOfOrder[:min(len(s.OutOfOrder), 5)] {
		r.t.Errorf("one of %d jobs out of order: %s", len(s.OutOfOrder), r.ledger.KeyHistory(id))
	}
	for _, lane := range r.orderedLanes {
		assert.NotZero(r.t, r.ledger.Latest(lane), "%s had calls", lane.Queue())
	}
	assert.GreaterOrEqual(r.t, s.Confirmed, r.jobs)
	assert.Positive(r.t, s.Parked, "doomed jobs were sent")
}
