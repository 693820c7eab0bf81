package dedup_test

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

var errBroken = errors.New("broken")

// worker plays the router and a transport around retry(dedup(handler)).
type worker struct {
	chain       message.HandlerFunc
	source      delivery.Source
	queue       string
	publishWith func([]*message.Message) error
}

func newWorker(t *testing.T, config dedup.Config, handler message.HandlerFunc) worker {
	t.Helper()
	deduplicate, err := dedup.New(config)
	require.NoError(t, err)
	again, err := retry.New(retry.Config{})
	require.NoError(t, err)
	return worker{chain: again(deduplicate(handler)), queue: "orders", publishWith: func([]*message.Message) error { return nil }}
}

func (w worker) deliver(msg *message.Message) (outcome delivery.Outcome) {
	source := w.source
	source.Broker = keeper{received: msg}
	source.Subscription = &delivery.Subscription{
		Queue:     w.queue,
		Logger:    slog.New(slog.DiscardHandler),
		OnOutcome: func(o delivery.Outcome) { outcome = o },
	}
	d := delivery.New(context.Background(), source)
	msg = msg.Copy()
	d.Offer(context.Background(), msg)
	if outputs, err := w.chain(msg); err != nil || w.publishWith(outputs) != nil {
		msg.Nack()
	} else {
		msg.Ack()
	}
	d.Settle(d.Await(context.Background()))
	return outcome
}

// keeper is a broker that accepts every delayed copy.
type keeper struct {
	delivery.Broker
	received *message.Message
}

func (k keeper) Received() *message.Message                                { return k.received.Copy() }
func (keeper) Delay(context.Context, delivery.Wait, delivery.Record) error { return nil }
func (keeper) Returning() bool                                             { return false }

// flakyStore is a memory store that can be made to fail or to hang.
type flakyStore struct {
	dedup.Store
	down, stalled atomic.Bool
}

func newFlakyStore() *flakyStore { return &flakyStore{Store: dedup.NewMemoryStore(0)} }

func (s *flakyStore) check(ctx context.Context) error {
	if s.stalled.Load() {
		<-ctx.Done()
	}
	if s.down.Load() {
		return errBroken
	}
	return ctx.Err()
}

func (s *flakyStore) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedup.State, error) {
	if err := s.check(ctx); err != nil {
		return "", err
	}
	return s.Store.Claim(ctx, key, owner, lease)
}

func (s *flakyStore) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	if err := s.check(ctx); err != nil {
		return false, err
	}
	return s.Store.Renew(ctx, key, owner, lease)
}

func (s *flakyStore) Commit(ctx context.Context, key string, window time.Duration) error {
	if err := s.check(ctx); err != nil {
		return err
	}
	return s.Store.Commit(ctx, key, window)
}

func (s *flakyStore) Release(ctx context.Context, key, owner string) error {
	if err := s.check(ctx); err != nil {
		return err
	}
	return s.Store.Release(ctx, key, owner)
}

// newMessage takes its metadata as pairs of key and value.
func newMessage(uuid, payload string, metadata ...string) *message.Message {
	msg := message.NewMessage(uuid, []byte(payload))
	for i := 0; i < len(metadata); i += 2 {
		msg.Metadata.Set(metadata[i], metadata[i+1])
	}
	return msg
}

func succeed(*message.Message) ([]*message.Message, error) { return nil, nil }

func awaitCancel(msg *message.Message) ([]*message.Message, error) {
	<-msg.Context().Done()
	return nil, msg.Context().Err()
}
