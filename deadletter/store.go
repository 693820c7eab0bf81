package deadletter

import (
	"context"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Store keeps dead letters outside the broker, each as it would lie in a DLQ. Package pgtable has one.
type Store interface {
	// Counts returns how many messages each work queue has parked.
	Counts(ctx context.Context) (map[string]int, error)
	// Scan visits the messages that were there when it began, a page at a time.
	Scan(ctx context.Context, scan Scan) error
	// Add parks messages for a work queue.
	Add(ctx context.Context, queue string, messages []amqp091.Delivery) error
}

// Scan is one pass over a work queue's dead letters.
type Scan struct {
	Queue string
	// IDs, if set, lets a store leave out messages that have none of them as ID or UUID,
	// in any letter case and without surrounding spaces.
	IDs []string
	// A page ends at MaxPage messages, or with the one that brings its bodies to MaxBytes.
	MaxPage, MaxBytes int
	// Removes says that Visit may remove messages, so no other such scan may have the same ones.
	Removes bool
	// Visit is given each page and the number of messages in all. It may see only the first one or
	// more, and the next page must then start with the rest. Those at the indexes in remove must
	// be removed even if it also fails or the context has ended. An error ends the scan.
	Visit func(page []amqp091.Delivery, total int) (seen int, remove []int, err error)
}
