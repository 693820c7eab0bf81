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

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

var errBroken = errors.New("broken")

// worker plays the router and a transport around retry(dedup(handler)).
type worker struct {
	chain       message.HandlerFunc
	properties  scheduler.Properties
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

// deliver returns the first outcome of a subscription that has this one message.
func (w worker) deliver(msg *message.Message) delivery.Outcome {
	outcomes := make(chan delivery.Outcome, 8)
	sub := &scheduler.Subscription{Queue: w.queue, Logger: slog.New(slog.DiscardHandler), OnOutcome: func(o delivery.Outcome) { outcomes <- o }}
	group := scheduler.NewGroup(context.Background())
	defer group.Drain()
	messages, _ := group.NewSubscriber(scheduler.Settings{Concurrency: 1, Prefetch: 1, DrainTimeout: time.Minute}).Subscribe(context.Background(), sub,
		func(_ context.Context, session *scheduler.Session) (scheduler.Channel, error) {
			return &transport{session: session, msg: msg, properties: w.properties}, nil
		}, func() {})
	go func() {
		for msg := range messages {
			if outputs, err := w.chain(msg); err != nil || w.publishWith(outputs) != nil {
				msg.Nack()
			} else {
				msg.Ack()
			}
		}
	}()
	return <-outcomes
}

// transport has one message, and accepts every delayed copy.
type transport struct {
	scheduler.Channel // for the methods that only an ordered queue needs

	scheduler.Fetched
	session    *scheduler.Session
	msg        *message.Message
	properties scheduler.Properties
}

func (t *transport) Consume(context.Context, int) error {
	t.session.Receive(scheduler.Arrival{Fetched: t})
	return nil
}

func (*transport) Cancel(context.Context, bool) (bool, error)                   { return false, nil }
func (*transport) Close()                                                       {}
func (*transport) Ack()                                                         {}
func (*transport) Delay(context.Context, scheduler.Wait, delivery.Record) error { return nil }
func (t *transport) Decode() (*message.Message, error)                          { return t.Received(), nil }
func (t *transport) Received() *message.Message                                 { return t.msg.Copy() }
func (t *transport) Properties() scheduler.Properties                           { return t.properties }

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
