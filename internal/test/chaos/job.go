// Package chaos checks that no message is lost, and no key loses its order, while workers,
// servers and connections fail.
//
// A producer sends jobs that say how they are to fail. Worker processes report every call
// of a handler, and a [Ledger] holds those reports, the dead-letter queues and the rows in
// Postgres against what the broker confirmed. `make chaos` runs the full form.
// MILLPOND_CHAOS_SEED repeats a run's jobs and order of faults, though not its timing.
package chaos

import (
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/rabbitmq/amqp091-go"
)

// Job is a message's payload: what its handler is to do.
type Job struct {
	ID   int
	Lane Lane
	// In an ordered lane, Place is the job's among those of its Key. It starts at 1.
	Key   string `json:",omitempty"`
	Place int    `json:",omitempty"`
	// Failures is the retry number from which it succeeds. A doomed job never does.
	Failures int  `json:",omitempty"`
	Doomed   bool `json:",omitempty"`
	// After, if set, is the delay that each failure asks for. It goes down the ladder.
	After time.Duration `json:",omitempty"`
	// Rare sends its failures through the tier of RareDelay, which nothing else uses.
	Rare bool `json:",omitempty"`
	// Slow makes each of its calls take SlowTime.
	Slow bool `json:",omitempty"`
	// NotBefore is when a job that was published with a delay is due.
	NotBefore time.Time `json:",omitzero"`
}

// RareDelay is the delay of the one tier that can be known to be empty under load.
const RareDelay = 350 * time.Millisecond

// SlowTime is longer than a link that keeps dropping stays up.
const SlowTime = 3 * time.Second

// KeyHeader has the key of a job in an ordered lane.
const KeyHeader = "key"

// Lane is a work queue, and the policy of its handler.
type Lane struct {
	QueueType string
	Dedup     Dedup
	// Ordered keeps the order of each key: in Postgres under the inbox, and otherwise in Redis.
	Ordered bool
}

// Dedup is what removes a lane's duplicates.
type Dedup string

// A lane with NoDedup shows the repeats of order itself, which the others would hide.
const (
	Redis   Dedup = "redis"
	Inbox   Dedup = "inbox"
	NoDedup Dedup = "plain"
)

// Queue returns the name of the lane's queue and handler.
func (l Lane) Queue() string {
	name := l.QueueType + "-" + string(l.Dedup)
	if l.Ordered {
		return name + "-ordered"
	}
	return name
}

// AMQP returns the lane's config, on the pond's own connection.
func (l Lane) AMQP() amqp.Config {
	config := amqp.NewDurableQueueConfig("")
	config.Queue.Arguments = amqp091.Table{"x-queue-type": l.QueueType}
	return config
}

// Call is a worker's report of one call of a handler, written before the handler returns.
type Call struct {
	Job int
	// Copy is the message's UUID. A job that is sent twice has two, each with its own retries.
	Copy           string
	Retry          int
	Started, Ended time.Time
	// Worker is the ID of the process.
	Worker int
	// RetryDue is the earliest time for the next retry. It is zero if the call succeeded.
	RetryDue time.Time `json:",omitzero"`
}

// Settings is a worker's one argument, as JSON.
type Settings struct {
	AMQPURLs                           []string
	RedisURL, RedisPrefix, PostgresURL string
	Lanes                              []Lane
	Steps                              []time.Duration
	Jitter                             float64
}

// Ready is a worker's first line of output. Each later line is a [Call].
const Ready = "ready"
