package rabbitmq

import (
	"context"
	"errors"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// trySuspects runs until the subscription stops fetching.
func (s *subscription) trySuspects() {
	for {
		flow, changed := s.shared.Flow()
		wait := suspectsPoll
		if flow != delivery.FlowNone {
			if err := s.emptySuspects(); err != nil && !s.stopping() {
				s.logger.Debug("cannot read the suspects queue", "error", err)
				wait = time.Second
			}
		}
		select {
		case <-s.newSuspect:
		case <-changed:
		case <-time.After(wait):
		case <-s.fetching.Done():
			return
		}
	}
}

func (s *subscription) emptySuspects() error {
	return s.eachSuspect(s.fetching, func(trial *session) (bool, error) {
		if flow, _ := s.shared.Flow(); flow == delivery.FlowNone {
			return false, nil
		}
		if err := s.client.solitude.rest(s.fetching); err != nil {
			return false, err
		}
		return trial.tryOne()
	})
}

// handBackSuspects returns the untried suspects to the work queue at a clean stop. The
// release that comes next may be a rollback, which knows of no suspects queue.
func (s *subscription) handBackSuspects() {
	if !s.hadSuspects.Load() {
		return
	}
	ctx, cancel := context.WithTimeout(s.client.life, quorum.SafeAge+farewell)
	defer cancel()
	const batch = 100 // what is fetched and then not copied in time counts as a crash
	fetched := 0
	_ = s.eachSuspect(ctx, func(trial *session) (bool, error) { // retiring the session copies the rest
		j, err := trial.fetchSuspect(ctx)
		if fetched++; fetched%batch == 0 {
			trial.clearMarked()
		}
		return j != nil && ctx.Err() == nil, err
	})
}

// eachSuspect calls next until it has had enough, if the suspects queue has any.
func (s *subscription) eachSuspect(ctx context.Context, next func(*session) (more bool, err error)) error {
	conn, err := s.link.Conn(ctx)
	if err != nil {
		return err
	}
	trial, err := link.Await(ctx, func() (*session, error) { return s.newSession(conn) })
	if err != nil {
		return err
	}
	defer trial.retire()
	waiting, err := link.Await(ctx, func() (amqp091.Queue, error) {
		return trial.channel.QueueDeclarePassive(s.suspectsQueue(), true, false, false, false, nil)
	})
	if link.HasCode(err, amqp091.NotFound) {
		return nil // the next suspect has it declared again
	}
	for more := waiting.Messages > 0; more && err == nil; {
		s.hadSuspects.Store(true)
		if err = s.client.awaitPublishing(ctx); err == nil {
			more, err = next(trial)
		}
	}
	return err
}

// awaitPublishing waits until the broker answers a message, here one that goes nowhere. A
// suspect fetched while no copy can be stored would go back unsettled, and that counts as a crash.
func (c *Client) awaitPublishing(ctx context.Context) error {
	probe := amqp091.Publishing{Body: []byte{0}} // an alarm lets a first message through if it has no body
	err := c.sender.Send(ctx, confirm.Message{AllowUnroutable: true, Publishing: probe})[0]
	if errors.Is(err, confirm.ErrRefused) {
		return nil
	}
	return err
}

func (s *subscription) suspectsQueue() string {
	return s.client.config.Scheme.Suspects(s.queue.name).Name
}

// fetchSuspect returns nil if there is none.
func (s *session) fetchSuspect(ctx context.Context) (*job, error) {
	d, err := link.Await(ctx, func() (*amqp091.Delivery, error) {
		d, found, err := s.channel.Get(s.suspectsQueue(), false)
		if !found {
			return nil, err
		}
		return &d, nil
	})
	if d == nil {
		return nil, err
	}
	j := s.newJob(d)
	crashes, _ := wire.Redeliveries(d)
	j.record.Suspicions += crashes
	return j, nil
}

// tryOne fetches a suspect only once it can run alone, so that a crash while it is
// unsettled is evidence against it.
func (s *session) tryOne() (found bool, err error) {
	if !s.takeSlot() {
		return false, s.fetching.Err()
	}
	defer func() { <-s.slots }()
	endTrial, err := s.client.solitude.beginTrial(s.fetching)
	if err != nil {
		return false, err
	}
	defer endTrial()
	// Asked again, since the wait for a turn can be long, but briefly, since handlers are held back.
	briefly, cancel := context.WithTimeout(s.fetching, time.Second)
	defer cancel()
	if err := s.client.awaitPublishing(briefly); err != nil {
		return false, err
	}

	j, err := s.fetchSuspect(s.life) // a stop must not leave it fetched and unmarked
	if j == nil {
		return false, err
	}
	if j.record.Suspicions >= suspicionsToTry+crashesToPark {
		j.park(errCrashes)
	} else {
		j.hand()
	}
	return true, s.awaitInFlight()
}
