// Package batch merges concurrent calls to a server into one round trip.
package batch

import (
	"context"
	"runtime"
	"sync"
)

// Batcher sends one batch at a time, made of whatever queued up during the last one.
// So a lone call never waits, and there is no timer, nor any goroutine when idle.
type Batcher[T any] struct {
	send func(context.Context, []T) error

	mu     sync.Mutex
	queued *batch[T]
	flying *batch[T]
}

type batch[T any] struct {
	calls   []call[T]
	waiting int
	ctx     context.Context
	cancel  context.CancelFunc
	done    chan struct{}
	err     error
}

type call[T any] struct {
	ctx     context.Context
	request T
}

// New returns a batcher whose send writes each answer into its request. An error from send
// fails the whole batch. Its context ends once every caller in the batch has given up.
func New[T any](send func(context.Context, []T) error) *Batcher[T] {
	return &Batcher[T]{send: send}
}

// Do returns when request has been sent and answered, or ctx has ended.
// After an error the request may still be in use, and must not be read.
func (b *Batcher[T]) Do(ctx context.Context, request T) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	mine := b.join(call[T]{ctx, request})
	select {
	case <-mine.done:
		if err := ctx.Err(); err != nil {
			return err // it may have been left out
		}
		return mine.err
	case <-ctx.Done():
		b.leave(mine)
		return ctx.Err()
	}
}

func (b *Batcher[T]) join(c call[T]) *batch[T] {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.queued == nil {
		b.queued = &batch[T]{done: make(chan struct{})}
		if b.flying != nil { // batches under load are alike in size
			b.queued.calls = make([]call[T], 0, len(b.flying.calls))
		}
	}
	mine := b.queued
	mine.calls = append(mine.calls, c)
	mine.waiting++
	if b.flying == nil {
		go b.run(b.advance())
	}
	return mine
}

// leave drops a batch that nobody waits for, so a stalled connection holds up no later call.
func (b *Batcher[T]) leave(mine *batch[T]) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if mine.waiting--; mine.waiting > 0 {
		return
	}
	switch mine {
	case b.queued:
		b.queued = nil
	case b.flying:
		mine.cancel()
		if next := b.advance(); next != nil {
			go b.run(next)
		}
	}
}

// advance puts the queued batch, if any, in flight. It needs b.mu.
func (b *Batcher[T]) advance() *batch[T] {
	b.flying, b.queued = b.queued, nil
	if b.flying != nil {
		b.flying.ctx, b.flying.cancel = context.WithCancel(context.Background())
	}
	return b.flying
}

func (b *Batcher[T]) run(current *batch[T]) {
	for current != nil {
		requests := make([]T, 0, len(current.calls))
		for _, c := range current.calls {
			if c.ctx.Err() == nil {
				requests = append(requests, c.request)
			}
		}
		if len(requests) > 0 {
			current.err = b.send(current.ctx, requests)
		}
		current.cancel()
		close(current.done)
		runtime.Gosched() // lets the callers that are ready join the next batch
		current = b.after(current)
	}
}

// after returns the batch to send next, or nil if there is none or another goroutine has taken over.
func (b *Batcher[T]) after(sent *batch[T]) *batch[T] {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.flying != sent {
		return nil
	}
	return b.advance()
}
