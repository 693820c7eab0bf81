package ordermodel

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/order"
)

const ms = time.Millisecond

// setUp is what a seed fixes for a whole run.
type setUp struct {
	dedups, continues, inPlace, named, limited, classic bool
	// Each instance picks one of each.
	slots, prefetches []int
	// withID and failing are shares of the messages.
	withID, failing   float64
	callTime, network time.Duration
	backlogsBeyond    uint64
	// Without faulty there are only deploys, pauses and operators, and nothing may be repeated.
	faulty                        bool
	faultsPerStep                 float64
	storeHangs, forgets, vanishes bool
}

// world is one run.
type world struct {
	setUp
	t       *testing.T
	began   time.Time
	claims  dedup.BatchStore
	running sync.WaitGroup

	dice   sync.Mutex
	random *rand.Rand

	mu sync.Mutex
	broker
	orders      order.Store
	instances   [3]*instance
	started     int
	progressed  time.Time // when a job last used up a failure, or had its first success
	jobs        []*job
	keys        map[string]*key
	onStep      func(in *instance, step string)
	storeFailed bool
	// calm ends the faults, and over the restarts.
	calm, over             bool
	mayRepeat, storeForgot bool
	failure                string
	trace                  []func() string
}

func newWorld(t *testing.T, seed uint64) *world {
	w := &world{
		t: t, began: time.Now(), random: rand.New(rand.NewPCG(seed, 0)), keys: map[string]*key{},
		orders: order.NewMemoryStore(), claims: dedup.NewMemoryStore(0).(dedup.BatchStore),
	}
	w.setUp = setUp{
		dedups: w.chance(0.5), continues: w.chance(0.25), inPlace: w.chance(0.1), named: w.chance(0.3), limited: w.chance(0.1),
		slots: []int{1, 2, 8}, prefetches: []int{0, 0, 0, 1, 3, 30},
		withID: pick(w, 1, 1, 1, 0.5, 0), failing: pick(w, 0.02, 0.1, 0.3),
		callTime: pick(w, ms, 30*ms, 300*ms), network: pick(w, ms/10, 3*ms, 20*ms),
		classic: w.chance(0.3), backlogsBeyond: pick[uint64](w, 2, 4, 16),
		faulty: w.chance(0.85), faultsPerStep: pick(w, 0, 0.002, 0.01),
		storeHangs: w.chance(0.5), forgets: w.chance(0.15), vanishes: w.chance(0.1),
	}
	return w
}

func (w *world) lock() (unlock func()) {
	w.mu.Lock()
	return w.mu.Unlock
}

func (w *world) intN(n int) int {
	w.dice.Lock()
	defer w.dice.Unlock()
	return w.random.IntN(n)
}

func pick[T any](w *world, choices ...T) T { return choices[w.intN(len(choices))] }

func (w *world) chance(p float64) bool { return float64(w.intN(1e6)) < p*1e6 }

func (w *world) upTo(d time.Duration) time.Duration { return time.Duration(w.intN(int(d) + 1)) }

func (w *world) latency() time.Duration { return w.upTo(w.network) }

// preemption is how long a goroutine is kept from its next statement.
func (w *world) preemption() time.Duration { return w.upTo(pick(w, 0, 0, 0, 5*ms)) }

// fails needs the lock, as do logf and failf.
func (w *world) fails(p float64) bool { return w.faulty && !w.calm && w.chance(p) }

func (w *world) logf(format string, args ...any) {
	if at := time.Since(w.began); w.failure == "" {
		w.trace = append(w.trace, func() string { return fmt.Sprintf("%9.4f ", at.Seconds()) + fmt.Sprintf(format, args...) })
	}
}

// failf keeps the first failure, and ends the trace there.
func (w *world) failf(format string, args ...any) {
	if w.failure == "" {
		w.failure = fmt.Sprintf(format, args...)
	}
}

func (w *world) report() {
	if w.failure == "" {
		return
	}
	var trace strings.Builder
	for _, line := range w.trace {
		fmt.Fprintln(&trace, line())
	}
	w.t.Errorf("\n%sFAILURE: %s, with %+v", &trace, w.failure, w.setUp)
}
