// Package confirm publishes with pipelined confirms and tells each message's fate.
package confirm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/semaphore"

	"github.com/millpond-go/millpond/internal/link"
)

var (
	// ErrRefused means the broker did not take a message.
	ErrRefused = errors.New("refused by the broker")
	// ErrUnconfirmed means no answer came, so the broker may or may not have the message.
	ErrUnconfirmed = errors.New("not confirmed by the broker")
)

const (
	// window bounds the unconfirmed messages on a channel; each 32 KiB of body counts as one more.
	window       = 2048
	bytesPerUnit = 32 << 10
	maxChunk     = window / 4
	// A body this large may be over the broker's limit, which costs the whole channel.
	largeBody = 4 << 20

	maxPrivateChannels = 16
	maxResends         = 5
)

// Message is one publish. Its Publishing must have passed wire.Check.
type Message struct {
	Exchange, RoutingKey string
	// AllowUnroutable counts a message that no queue takes as sent.
	AllowUnroutable bool
	amqp091.Publishing
}

// mandatory is false for a direct reply-to answer, which older brokers deliver and also return.
func (m *Message) mandatory() bool {
	isDirectReply := m.Exchange == "" && strings.HasPrefix(m.RoutingKey, "amq.rabbitmq.reply-to.")
	return !m.AllowUnroutable && !isDirectReply
}

func (m *Message) weight() int64 { return min(1+int64(len(m.Body))/bytesPerUnit, maxChunk) }

// Sender shares one channel among all its callers.
type Sender struct {
	link    *link.Link
	private *semaphore.Weighted
	turn    *semaphore.Weighted // guards shared
	shared  *channel
	stalled stalledRoutes
}

// NewSender returns a sender that lasts as long as l.
func NewSender(l *link.Link) *Sender {
	return &Sender{link: l, private: semaphore.NewWeighted(maxPrivateChannels), turn: semaphore.NewWeighted(1)}
}

// Send publishes the messages in order and returns an error for each: nil once the broker
// has confirmed and routed it. A message cut off by a lost connection is sent again, so
// it may arrive twice.
func (s *Sender) Send(ctx context.Context, messages ...Message) []error {
	requests := make([]*request, len(messages))
	for i := range messages {
		requests[i] = &request{Message: &messages[i]}
	}
	for rest := requests; len(rest) > 0; {
		n, weight := 0, int64(0)
		for ; n < len(rest) && weight+rest[n].weight() <= maxChunk; n++ {
			weight += rest[n].weight()
		}
		s.sendChunk(ctx, rest[:n])
		rest = rest[n:]
	}
	errs := make([]error, len(requests))
	for i, req := range requests {
		errs[i] = req.err
	}
	return errs
}

func (s *Sender) sendChunk(ctx context.Context, requests []*request) {
	private := slices.ContainsFunc(requests, func(req *request) bool { return len(req.Body) >= largeBody })
	for range 1 + maxResends {
		var err error
		if private {
			err = s.sendPrivately(ctx, requests)
		} else {
			// A refusal closes the channel without saying whose fault it was.
			private, err = s.sendShared(ctx, requests)
		}
		requests = unanswered(requests)
		for _, req := range requests {
			req.err = fmt.Errorf("%w: %w", ErrUnconfirmed, err)
		}
		if len(requests) == 0 || ctx.Err() != nil || errors.Is(err, link.ErrClosed) {
			return
		}
	}
}

func unanswered(requests []*request) []*request {
	var rest []*request
	for _, req := range requests {
		if !req.answered {
			rest = append(rest, req)
		}
	}
	return rest
}

func (s *Sender) sendShared(ctx context.Context, requests []*request) (refused bool, err error) {
	if err := s.turn.Acquire(ctx, 1); err != nil {
		return false, err
	}
	if s.shared != nil && s.shared.isStale() {
		go s.shared.retire()
		s.shared = nil
	}
	if s.shared == nil || s.shared.IsClosed() {
		if s.shared, err = openChannel(ctx, s.link, window); err == nil {
			go s.watch(s.shared)
		}
	}
	ch := s.shared
	s.turn.Release(1)
	if err != nil {
		return false, err
	}
	err = s.stalled.resolve(ctx, requests, func(req *request) error { return ch.send(ctx, []*request{req}) })
	if err == nil {
		err = ch.send(ctx, unanswered(requests))
	}
	return isRefusal(err), err
}

// sendPrivately sends one message at a time on a channel that nobody shares, so that a
// refusal is that message's own.
func (s *Sender) sendPrivately(ctx context.Context, requests []*request) (err error) {
	if err := s.private.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.private.Release(1)
	var ch *channel
	defer func() {
		if ch != nil {
			go func() { _ = ch.Close() }()
		}
	}()
	for _, req := range requests {
		if ch == nil || ch.IsClosed() {
			if ch, err = openChannel(ctx, s.link, maxChunk); err != nil {
				return err
			}
		}
		if err := ch.send(ctx, []*request{req}); isRefusal(err) {
			req.answer(fmt.Errorf("%w: %w", ErrRefused, err))
		} else if err != nil {
			return err
		}
	}
	return nil
}

// isRefusal tells the broker's closing of a channel from the loss of the connection.
func isRefusal(err error) bool {
	closed, ok := errors.AsType[*amqp091.Error](err)
	return ok && closed.Server && closed.Recover
}
