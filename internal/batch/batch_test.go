package batch_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/batch"
)

// server answers a batch only when told to, whatever its context says.
type server struct {
	*batch.Batcher[int]
	sent []flight
}

type flight struct {
	ctx      context.Context
	requests []int
	answer   chan error
}

func newServer() *server {
	s := &server{}
	s.Batcher = batch.New(func(ctx context.Context, requests []int) error {
		f := flight{ctx, requests, make(chan error)}
		s.sent = append(s.sent, f)
		return <-f.answer
	})
	return s
}

func (s *server) call(ctx context.Context, request int) <-chan error {
	result := make(chan error, 1)
	go func() { result <- s.Do(ctx, request) }()
	synctest.Wait()
	return result
}

func (s *server) answer(n int, err error) {
	s.sent[n].answer <- err
	synctest.Wait()
}

// In each of these, synctest also fails the test if a goroutine is left.

func TestALoneCallGoesAtOnceAndTheRestGoTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, refused := newServer(), errors.New("refused")
		first := s.call(t.Context(), 1)
		require.Equal(t, []int{1}, s.sent[0].requests)
		second, third := s.call(t.Context(), 2), s.call(t.Context(), 3)
		s.answer(0, nil)
		require.Equal(t, []int{2, 3}, s.sent[1].requests)
		s.answer(1, refused)
		require.NoError(t, <-first)
		require.ErrorIs(t, <-second, refused)
		require.ErrorIs(t, <-third, refused)
	})
}

func TestACancelledCallFailsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		early, cancelEarly := context.WithCancel(t.Context())
		late, cancelLate := context.WithCancel(t.Context())
		s.call(t.Context(), 1)
		queued, flying, patient := s.call(early, 2), s.call(late, 3), s.call(t.Context(), 4)

		cancelEarly()
		require.ErrorIs(t, <-queued, context.Canceled)
		s.answer(0, nil)
		require.Equal(t, []int{3, 4}, s.sent[1].requests)

		cancelLate()
		require.ErrorIs(t, <-flying, context.Canceled)
		require.NoError(t, s.sent[1].ctx.Err())
		s.answer(1, nil)
		require.NoError(t, <-patient)
	})
}

func TestAStalledBatchThatNobodyWaitsForHoldsUpNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		ctx, cancel := context.WithCancel(t.Context())
		s.call(ctx, 1)
		second := s.call(t.Context(), 2)
		cancel()
		synctest.Wait()
		require.Error(t, s.sent[0].ctx.Err())

		third := s.call(t.Context(), 3)
		s.answer(0, nil)
		require.Len(t, s.sent, 2, "the stalled batch's return must not start a second flight")
		s.answer(1, nil)
		s.answer(2, nil)
		require.NoError(t, errors.Join(<-second, <-third))
	})
}
