package chaos

import (
	"context"
	"encoding/json"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
)

const (
	batchSize = 20
	// slowPerSecond leaves most of the workers' slots, and of their Postgres connections, to the other jobs.
	slowPerSecond = 8
	// maxInFlight keeps a slow machine from building a backlog that outlasts the faults.
	maxInFlight = 10 // seconds' worth
)

// startProducer sends jobs at the run's rate until stop is called.
func (r *run) startProducer() (stop func()) {
	pond, err := millpond.New(millpond.Config{
		AMQP:         amqp.NewDurableQueueConfig(r.settings.AMQPURLs[0]),
		FailoverURLs: r.settings.AMQPURLs[1:],
		Logger:       slog.New(slog.DiscardHandler),
	})
	require.NoError(r.t, err)
	ctx, cancel := context.WithCancel(r.t.Context())
	var sending sync.WaitGroup
	sending.Go(func() {
		random := rand.New(rand.NewPCG(r.seed, 1))
		tick := time.Tick(batchSize * time.Second / time.Duration(r.rate))
		slots := make(chan struct{}, 8) // so that one slow confirm does not stop the load
		for id := 0; ctx.Err() == nil; <-tick {
			if r.ledger.Progress().InFlight > maxInFlight*r.rate {
				continue
			}
			lane := r.pickLane(random)
			var jobs []Job
			for range batchSize {
				id++
				job := r.newJob(random, id, lane)
				jobs = append(jobs, job)
				if random.IntN(10) == 0 {
					jobs = append(jobs, job)
				}
			}
			slots <- struct{}{}
			sending.Go(func() {
				r.send(pond.Publisher(), jobs)
				<-slots
			})
		}
	})
	for i, lane := range r.orderedLanes {
		sending.Go(func() { r.produceInOrder(ctx, pond.Publisher(), lane, i) })
	}
	stop = sync.OnceFunc(func() {
		cancel()
		sending.Wait()
		assert.NoError(r.t, pond.Close())
	})
	r.t.Cleanup(stop)
	return stop
}

// pickLane gives the inbox, which costs a transaction a call, a quarter of the jobs.
func (r *run) pickLane(random *rand.Rand) Lane {
	return Lane{QueueType: r.queueTypes[random.IntN(len(r.queueTypes))], Dedup: []Dedup{Inbox, Redis, Redis, Redis}[random.IntN(4)]}
}

// produceInOrder sends a key's next job only once its last is confirmed, so the queue has them in
// order whatever is sent again. It adds a twentieth to the run's rate.
func (r *run) produceInOrder(ctx context.Context, publisher message.Publisher, lane Lane, index int) {
	const perKeyPerSecond, idsPerLane = 5, 10_000_000
	random, id := rand.New(rand.NewPCG(r.seed, uint64(2+index))), (1+index)*idsPerLane
	last := make([]Job, max(2, r.rate/20/perKeyPerSecond))
	for tick := time.Tick(time.Second / perKeyPerSecond); ctx.Err() == nil; <-tick {
		if r.ledger.Progress().InFlight > maxInFlight*r.rate {
			continue
		}
		var jobs []Job
		for i, before := range last {
			id++
			job := r.newJob(random, id, lane)
			job.Key, job.Place = before.Key, before.Place+1
			switch replaced := random.IntN(3) == 0; {
			case before.Key == "" || before.Doomed && replaced:
				job.Key, job.Place = strconv.Itoa(id), 1
			case before.Doomed: // it must be parked behind that, and never called
				job.Doomed = true
			}
			job.NotBefore = time.Time{} // it would join the queue after later ones
			if last[i], jobs = job, append(jobs, job); random.IntN(10) == 0 {
				jobs = append(jobs, job)
			}
		}
		r.send(publisher, jobs)
	}
}

func (r *run) newJob(random *rand.Rand, id int, lane Lane) Job {
	job := Job{ID: id, Lane: lane}
	wait := time.Duration(10+random.IntN(900)) * time.Millisecond
	if wait == RareDelay {
		wait += time.Millisecond // retry.After would use the tier that must stay empty
	}
	switch percent := random.IntN(100); {
	case percent < 2:
		job.Doomed = true
	case percent < 12:
		job.Failures = 1 + random.IntN(2)
	case percent < 15:
		job.Failures, job.After = 1, wait
	case percent < 18:
		job.Failures, job.Rare = 1, r.rareJobs.Load()
	case percent < 20:
		job.NotBefore = time.Now().Add(wait)
	}
	// Drawn for every job, so that a seed gives the same jobs whenever the slow ones begin.
	slow := random.IntN(r.rate) < slowPerSecond
	job.Slow = slow && !job.Doomed && (r.alwaysSlowJobs || r.slowJobs.Load())
	return job
}

// send publishes jobs of one lane. As a careful producer would, it sends them all again
// after an error, which makes more duplicates.
func (r *run) send(publisher message.Publisher, jobs []Job) {
	var messages []*message.Message
	for _, job := range jobs {
		payload, err := json.Marshal(job)
		assert.NoError(r.t, err)
		msg := message.NewMessage(watermill.NewUUID(), payload)
		msg.SetContext(r.t.Context())
		middleware.SetCorrelationID(strconv.Itoa(job.ID), msg)
		if job.Key != "" {
			msg.Metadata.Set(KeyHeader, job.Key)
		}
		if !job.NotBefore.IsZero() {
			delay.Message(msg, delay.Until(job.NotBefore))
		}
		messages = append(messages, msg)
		r.ledger.Sending(job)
	}
	for deadline := time.Now().Add(2 * patience); r.t.Context().Err() == nil; time.Sleep(poll) {
		err := publisher.Publish(jobs[0].Lane.Queue(), messages...)
		if err == nil {
			for _, job := range jobs {
				r.ledger.Confirmed(job.ID)
			}
			return
		}
		if time.Now().After(deadline) {
			r.t.Errorf("the publisher never recovered: %v", err)
			return
		}
	}
}
