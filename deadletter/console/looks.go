package console

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/display"
	"github.com/millpond-go/millpond/topology"
)

const (
	maxLooks  = 32
	maxListed = 50
	// A page waits this long for a look. Then it says that it is reading, and polls.
	lookPatience = 700 * time.Millisecond
	// A look is used again for ten times as long as it took, within these bounds.
	minLookLife, maxLookLife = 5 * time.Second, 5 * time.Minute
)

// look is one reading of a queue, shared by every page that asks the same question.
type look struct {
	done chan struct{}

	// These are set before done closes.
	Groups   []deadletter.Group
	Messages []listed
	Err      error
	At       time.Time
	expires  time.Time
}

// listed is a message that may have had its body left out, to bound what looks keep.
type listed struct {
	deadletter.Message
	Size int
}

// Full reports whether more messages may match than were listed.
func (l *look) Full() bool { return len(l.Messages) == maxListed }

// Partial reports whether another reader held some of the messages.
func (l *look) Partial() bool { return errors.Is(l.Err, deadletter.ErrPartial) }

func (l *look) finished() bool {
	select {
	case <-l.done:
		return true
	default:
		return false
	}
}

func (l *look) expired() bool { return l.finished() && time.Now().After(l.expires) }

// asSummary is the look at s by cause. One serves all of its groups.
func (s selection) asSummary() selection {
	s.Cause, s.summary = "", true
	return s
}

// look returns the finished look at s, or nil if it takes longer than ctx.
func (c *Console) look(ctx context.Context, s selection) *look {
	l := c.startLook(s)
	if l == nil {
		return nil
	}
	select {
	case <-l.done:
	case <-ctx.Done():
	}
	if !l.finished() {
		return nil
	}
	return l
}

// startLook returns nil while too many looks are running.
func (c *Console) startLook(s selection) *look {
	c.mu.Lock()
	defer c.mu.Unlock()
	// An expired listing still serves justListed, but a lone message may be large.
	maps.DeleteFunc(c.looks, func(key selection, l *look) bool { return key.Message != "" && l.expired() })
	// Behind a long reading, an older answer beats none.
	if l := c.looks[s]; l != nil && (!l.expired() || c.reading(s.Queue)) {
		return l
	}
	for key, l := range c.looks {
		if len(c.looks) >= maxLooks && l.finished() {
			delete(c.looks, key)
		}
	}
	l := &look{done: make(chan struct{})}
	if len(c.looks) >= maxLooks || c.spawn(func() { l.read(c.life, c.client.Source(s.Queue), s) }) != nil {
		return nil
	}
	c.looks[s] = l
	return l
}

// reading needs c.mu.
func (c *Console) reading(queue string) bool {
	for key, l := range c.looks {
		if key.Queue == queue && !l.finished() {
			return true
		}
	}
	return false
}

func (l *look) read(ctx context.Context, source *deadletter.Source, s selection) {
	defer close(l.done)
	began := time.Now()
	if s.summary {
		l.Groups, l.Err = source.Groups(ctx, s.filter())
	} else {
		l.Messages, l.Err = list(ctx, source, s)
	}
	if errors.Is(l.Err, topology.ErrMissing) || errors.Is(l.Err, deadletter.ErrNotFound) { // an empty answer
		l.Err = nil
	}
	l.At = time.Now()
	life := minLookLife
	if l.Err == nil {
		life = min(max(life, 10*l.At.Sub(began)), maxLookLife)
	}
	l.expires = l.At.Add(life)
}

func list(ctx context.Context, source *deadletter.Source, s selection) (messages []listed, err error) {
	filter := s.filter()
	if filter.Limit == 0 {
		filter.Limit = maxListed
	}
	for m, err := range source.List(ctx, filter) {
		if err != nil {
			return messages, err
		}
		size := len(m.Body)
		if size > display.MaxText && s.Message == "" {
			m = deadletter.Message{ID: m.ID, UUID: m.UUID, Reason: m.Reason, Retries: m.Retries, Parked: m.Parked}
		}
		messages = append(messages, listed{m, size})
	}
	return messages, nil
}

// lookAtOne spares a search of the queue for a message that was just listed.
func (c *Console) lookAtOne(ctx context.Context, s selection) *look {
	if m, ok := c.justListed(s); ok {
		return &look{Messages: []listed{m}}
	}
	return c.look(ctx, s.One(s.Message))
}

func (c *Console) justListed(s selection) (listed, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, l := range c.looks {
		if key.Queue != s.Queue || !l.finished() || time.Since(l.At) > maxLookLife {
			continue
		}
		for _, m := range l.Messages {
			if m.ID == s.Message && len(m.Body) == m.Size {
				return m, true
			}
		}
	}
	return listed{}, false
}

// forget drops a queue's finished looks. Those still waiting for their turn will see it as it is now.
func (c *Console) forget(queue string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.looks, func(key selection, l *look) bool { return key.Queue == queue && l.finished() })
}
