package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/test/chaos"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/retry"
)

// workTime keeps handlers running, so that a fault finds some halfway.
const workTime = 20 * time.Millisecond

var (
	errPlanned = errors.New("a planned failure")
	errRare    = errors.New("a rare failure")
)

type handler struct {
	steps []time.Duration
	// ready is closed once reports may be written.
	ready <-chan struct{}
}

func (h handler) handle(msg *message.Message) error {
	started := time.Now()
	call := chaos.Call{Copy: msg.UUID, Retry: retry.Count(msg.Context()), Started: started, Worker: os.Getpid()}
	var job chaos.Job
	if err := json.Unmarshal(msg.Payload, &job); err != nil {
		log.Fatalf("message %s is corrupt: %v", msg.UUID, err)
	}
	call.Job = job.ID
	wait, err := h.work(msg.Context(), job, call.Retry)
	if call.Ended = time.Now(); err != nil {
		call.RetryDue = call.Ended.Add(wait)
	}
	<-h.ready
	// One unbuffered write to a pipe, which outlives a SIGKILL.
	if err := json.NewEncoder(os.Stdout).Encode(call); err != nil {
		log.Fatal(err)
	}
	return err
}

// work returns a failure with the least that the next retry must wait.
func (h handler) work(ctx context.Context, job chaos.Job, retries int) (time.Duration, error) {
	step := h.steps[min(retries, len(h.steps)-1)]
	if job.Lane.Dedup == chaos.Inbox {
		// Before any planned failure, which must roll it back.
		if _, err := pgstore.Tx(ctx).Exec(ctx, "INSERT INTO effects VALUES ($1)", job.ID); err != nil {
			return step, err
		}
	}
	time.Sleep(workTime)
	if job.Slow {
		select {
		case <-time.After(chaos.SlowTime):
		case <-ctx.Done():
			return step, ctx.Err()
		}
	}
	switch {
	case !job.Doomed && retries >= job.Failures:
		return 0, nil
	case job.Rare:
		return chaos.RareDelay, retry.After(errRare, chaos.RareDelay) // free of jitter, so that it takes the tier
	case job.After > 0:
		return job.After, retry.After(errPlanned, job.After)
	}
	return step, errPlanned
}
