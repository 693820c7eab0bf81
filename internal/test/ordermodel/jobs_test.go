package ordermodel

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/retry"
)

var errBoom = errors.New("boom")

// job is a message as the model knows it. The world's lock guards what changes.
type job struct {
	index  int
	key    string // empty for an unordered one
	number int    // among those of its key
	id     string
	takes  time.Duration
	// failures are what its calls return before one succeeds.
	failures  []error
	successes int
	handled   time.Time // first
	// excused marks one that has given up its place, and may run at any time.
	excused bool
	// gone marks one that need not run at all.
	gone bool
}

func (j *job) String() string { return fmt.Sprint(j.key, ".", j.number) }

// key is what the handler has seen of one.
type key struct {
	jobs    []*job
	running *instance
	// next follows the last success. A repeat takes it back.
	next int
}

// newJob needs the lock.
func (w *world) newJob(name string) *job {
	if w.keys[name] == nil {
		w.keys[name] = &key{}
	}
	k := w.keys[name]
	j := &job{index: len(w.jobs), key: name, number: len(k.jobs), takes: w.upTo(pick(w, 0, ms, w.callTime)), excused: name == ""}
	if w.chance(w.withID) {
		j.id = j.String()
	}
	if w.chance(0.01) {
		j.takes = w.upTo(5 * time.Second)
	}
	for failing := w.chance(w.failing); failing; failing = w.chance(0.5) {
		j.failures = append(j.failures, pick(w, errBoom, errBoom, errBoom, retry.Snooze(w.upTo(2*time.Second)), retry.Permanent(errBoom)))
	}
	k.jobs, w.jobs = append(k.jobs, j), append(w.jobs, j)
	return j
}

func (w *world) jobOf(msg *message.Message) *job {
	index, _ := strconv.Atoi(string(msg.Payload))
	return w.jobs[index]
}

// excuse needs the lock.
func (w *world) excuse(j *job, why string) {
	w.logf("%s %s, and gives up its place", j, why)
	j.excused = true
}

func (in *instance) handle(msg *message.Message) error {
	in.step("calling")
	unlock := in.lock()
	j := in.jobOf(msg)
	k := in.keys[j.key]
	if !in.dead {
		in.logf("calls %s", j)
		in.checkCall(k, j)
		k.running = in
	}
	unlock()

	err := scheduler.Sleep(msg.Context(), j.takes)

	defer in.step("returning")
	defer in.lock()()
	if k.running == in {
		k.running = nil
	}
	switch {
	case in.dead:
		return errCut
	case err == nil && len(j.failures) > 0:
		err, j.failures, in.progressed = j.failures[0], j.failures[1:], time.Now()
	case err == nil:
		if j.successes++; j.successes == 1 {
			j.handled, in.progressed = time.Now(), time.Now()
		}
		if !j.excused && (j.successes == 1 || !in.mayRepeatAnywhere(j)) {
			k.next = j.number + 1
		}
	}
	in.logf("has called %s: %v", j, err)
	return err
}

// mayRepeatAnywhere is true of a message with no ID, whose redelivery cannot be told from an equal message.
func (w *world) mayRepeatAnywhere(j *job) bool { return j.id == "" }

// checkCall has the first rule: one at a time and in order, but for repeats that are in order too.
func (w *world) checkCall(k *key, j *job) {
	if w.storeForgot {
		return
	}
	if j.key != "" && k.running != nil && !k.running.dead {
		w.failf("%s runs beside another call of its key, on %s", j, k.running.name)
	}
	if j.successes > 0 && !w.mayRepeat && !j.excused && (j.id != "" || !w.faulty) { // a copy can come twice
		w.failf("%s is repeated, with no fault to excuse that", j)
	}
	if skipped := w.firstOwed(k, j.number); skipped != nil && !j.excused && (j.successes == 0 || !w.mayRepeatAnywhere(j)) {
		w.failf("%s runs before %s", j, skipped)
	}
}

// firstOwed returns the first job that must run before the one with this number, if any.
func (w *world) firstOwed(k *key, before int) *job {
	for _, j := range k.jobs[min(k.next, before):before] {
		if !j.excused && (j.successes == 0 || !w.mayRepeatAnywhere(j)) {
			return j
		}
	}
	return nil
}

// reportedLost allows a key to go on without a message only if one has lost its place.
func (w *world) reportedLost(err error) {
	for name, k := range w.keys {
		if strings.Contains(err.Error(), strconv.Quote(name)) && !w.storeForgot && !slices.ContainsFunc(k.jobs, func(j *job) bool { return j.excused }) {
			w.failf("order is reported lost, and nothing was: %v", err)
		}
	}
}

// checkEnd has the promise that nothing is lost, and that a key's last word is its last message's.
func (w *world) checkEnd() {
	for _, j := range w.jobs {
		if j.successes == 0 && !j.gone {
			w.failf("%s was never handled", j)
		}
	}
	for _, k := range w.keys {
		if owed := w.firstOwed(k, len(k.jobs)); owed != nil && !w.storeForgot {
			w.failf("an earlier message was repeated after %s, which was not", owed)
		}
	}
}
