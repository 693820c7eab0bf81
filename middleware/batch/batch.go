// Package batch hands a handler many messages at once. Each keeps its own retries, dedup key and fate.
//
// A subscriber's Concurrency counts batches, and its window widens to fill them. Duplicates never
// reach the handler. With an inbox, a batch is one transaction. With Order, a batch has at most
// one message of each key. Only the pond's own subscriber fills batches; any other gives batches of one.
package batch

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/internal/span"
)

// Config says when a batch is handed over: as soon as it reaches any of these. Its zero value works.
type Config struct {
	// Size is the most messages in a batch. Zero means 100.
	Size int
	// MaxBytes is the most that a batch's payloads add up to, unless it has only one. Zero means 16 MiB.
	MaxBytes int
	// Wait is how long a message waits for others. Zero means 50ms.
	Wait time.Duration
}

const (
	maxSize = 10_000
	maxWait = 10 * time.Minute // well within the broker's consumer timeout
)

// HandlerFunc handles a batch. It returns nil if all succeeded, and the errors of [Fail], joined,
// if only some failed. Any other error, or a panic, says nothing of which message is to blame, so
// it is then called again with parts of the batch. Each message's context ends with the
// call's, and has the call's transaction too.
type HandlerFunc func(ctx context.Context, messages []*message.Message) error

// Handler returns a handler for router.AddConsumerHandler. It panics on a config that is out of range.
func Handler(config Config, handle HandlerFunc) message.NoPublishHandlerFunc {
	switch {
	case config.Size < 0 || config.Size > maxSize:
		panic(fmt.Sprintf("batch: Size is %d; use 1 to %d", config.Size, maxSize))
	case config.MaxBytes < 0:
		panic(fmt.Sprintf("batch: MaxBytes is %d; use a positive number, such as 1<<20", config.MaxBytes))
	case config.Wait != 0 && (config.Wait < time.Millisecond || config.Wait > maxWait):
		panic(fmt.Sprintf("batch: Wait is %s; use 1ms to %s, such as 50*time.Millisecond", config.Wait, span.Format(maxWait)))
	case handle == nil:
		panic("batch: the handler is nil")
	}
	batching := &scheduler.Batching{
		Size: cmp.Or(config.Size, 100), MaxBytes: cmp.Or(config.MaxBytes, 16<<20), Wait: cmp.Or(config.Wait, 50*time.Millisecond),
		Run: func(members []*scheduler.Member) { (&run{handle: handle, pending: members}).releaseAll() },
	}
	return batching.Join
}

// Fail is the failure of one message of a batch, and nil if err is. Return any number of them
// with [errors.Join]. The message's policy applies to err as if its own handler had returned it.
func Fail(msg *message.Message, err error) error {
	if err == nil {
		return nil
	}
	return &failure{msg, err}
}

type failure struct {
	msg *message.Message
	error
}

func (f *failure) Unwrap() error { return f.error }
