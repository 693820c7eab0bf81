package deadletter

import (
	"fmt"
	"os"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Batches start at one message and grow by this much, so that a short scan touches few.
const batchGrowth = 8

// batch holds the messages that were taken at once, and hands them out in pages.
//
// AMQP limits deliveries by number and not by size, and to give one back counts toward its
// delivery limit. So the bodies past maxBytes wait in a temporary file.
type batch struct {
	maxBytes int
	messages []amqp091.Delivery
	spilled  []extent // of each message's body; zero if that is in memory
	bytes    int      // added in all
	largest  int

	file *os.File
	end  int64
}

type extent struct {
	offset int64
	size   int
}

func (b *batch) len() int { return len(b.messages) }

func (b *batch) add(d amqp091.Delivery) {
	var at extent
	size := len(d.Body)
	if b.bytes >= b.maxBytes && size > 0 && b.spill(d.Body) == nil { // with no disk, memory must do
		at, d.Body = extent{b.end, size}, nil
		b.end += int64(size)
	}
	b.messages, b.spilled = append(b.messages, d), append(b.spilled, at)
	b.bytes, b.largest = b.bytes+size, max(b.largest, size)
}

func (b *batch) spill(body []byte) (err error) {
	if b.file == nil {
		if b.file, err = os.CreateTemp("", "millpond-bodies-"); err != nil {
			return err
		}
		_ = os.Remove(b.file.Name()) // where an open file can be, so that a kill leaves nothing
	}
	_, err = b.file.WriteAt(body, b.end)
	return err
}

// page returns the first messages, up to the one that brings their bodies to maxBytes.
func (b *batch) page() ([]amqp091.Delivery, error) {
	n := 0
	for bytes := 0; n < b.len() && bytes < b.maxBytes; n++ {
		if at := b.spilled[n]; at.size > 0 {
			body := make([]byte, at.size)
			if _, err := b.file.ReadAt(body, at.offset); err != nil {
				return nil, fmt.Errorf("read a body back from its temporary file: %w", err)
			}
			b.messages[n].Body, b.spilled[n] = body, extent{}
		}
		bytes += len(b.messages[n].Body)
	}
	return b.messages[:n], nil
}

// drop forgets the first n messages.
func (b *batch) drop(n int) {
	clear(b.messages[:n])
	b.messages, b.spilled = b.messages[n:], b.spilled[n:]
}

// nextSize is how many to take next, after a batch of which n were dealt with at once.
func (b *batch) nextSize(n int) int { return max(1, min(batchGrowth*n, b.maxBytes/max(1, b.largest))) }

func (b *batch) close() {
	if b.file != nil {
		_, _ = b.file.Close(), os.Remove(b.file.Name())
	}
}
