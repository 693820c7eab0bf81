package rabbitmq

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/quorum"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// A crash returns every prefetched message, and says nothing of which one caused it. So a
// message that is left unsettled twice moves to the suspects queue. From there it is fetched
// and run alone, and only a crash that happens then counts toward parking it.
const (
	suspicionsToTry = 2
	crashesToPark   = 3

	suspectsPoll = 15 * time.Second // for those that another instance left
)

var (
	errUnsettled = errors.New("it was delivered before and left unsettled")
	errCrashes   = fmt.Errorf("the process or its connection died %d times while this message ran alone", crashesToPark)
)

// setAsideIfSuspect reports whether it took the job. Copying a redelivered message is what
// counts its redeliveries on a classic queue, and keeps it from a quorum queue's delivery limit.
func (j *job) setAsideIfSuspect(d *amqp091.Delivery) bool {
	redeliveries, exact := wire.Redeliveries(d)
	suspicions := j.record.Suspicions + redeliveries
	if (exact && suspicions < suspicionsToTry) || j.queue.ephemeral() || !j.hasRoom() {
		return false
	}
	j.record.Suspicions = max(j.record.Suspicions, min(suspicions, suspicionsToTry))
	j.toSuspects, j.unhurried = j.record.Suspicions >= suspicionsToTry, true
	s := j.session
	s.inFlight.Go(func() {
		// No trial starts between this copy and its ack, where a crash would leave both.
		if !s.client.solitude.join(s.fetching) {
			return
		}
		defer s.client.solitude.part()
		defer s.acks.flush()
		j.settleUnseen(func(d *delivery.Delivery) error {
			if !j.toSuspects {
				return d.PutOff(errUnsettled)
			}
			defer s.wakeTrial()
			return d.Delay(delivery.PutOff, errUnsettled, delivery.Wait{}, j.record)
		})
	})
	return true
}

// clearMarked copies the marked jobs as they are, so that a clean stop adds no suspicion.
// Those it cannot copy in time go back to their queue like the rest.
func (s *session) clearMarked() {
	ctx, cancel := context.WithTimeout(context.Background(), quorum.SafeAge+farewell)
	defer cancel()
	var copying sync.WaitGroup
	for key := range s.marked.Range {
		j := key.(*job)
		copying.Go(func() {
			hand := inHand{arrival: j.arrival, queue: j.queue, unhurried: true}
			if !s.channel.IsClosed() && hand.Delay(ctx, delivery.Wait{Delay: span.ShortPutOff, Listed: true}, j.record) == nil {
				j.ack()
			}
		})
	}
	copying.Wait()
}

// hasRoom keeps a healthy message with huge headers from being parked for a redelivery.
func (j *job) hasRoom() bool {
	return wire.Check(wire.Publishing(j.Delivery), wire.NewBudget(j.queue.client.frameSize)) == nil
}

func (s *subscription) wakeTrial() {
	s.hadSuspects.Store(true)
	select {
	case s.newSuspect <- struct{}{}:
	default:
	}
}
