package deadletter

import (
	"context"
	"fmt"
	"math"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/confirm"
	"github.com/millpond-go/millpond/internal/wire"
)

const (
	// headerRenewed dates a copy, which may overtake the scan that made it.
	headerRenewed = "millpond-renewed"
	neverRenew    = math.MaxInt
)

// renewAt is the delivery count at which a message is replaced by a copy. AMQP does not show
// a queue's limit, which a policy may set, so an unknown one is taken to be the lowest.
func (s *Source) renewAt(ctx context.Context) (int, error) {
	if s.client.config.NoDeliveryLimit {
		return neverRenew, nil
	}
	if s.client.management == nil {
		return 1, nil
	}
	limit, err := s.client.management.deliveryLimit(ctx, s.dlq.Name)
	return limit / 2, err
}

// renew replaces the messages that are nearing the delivery limit, and marks them as gone.
func (s *Source) renew(ctx context.Context, page []amqp091.Delivery, gone []bool, at int) error {
	b, err := s.client.connect()
	if err != nil {
		return err
	}
	var copies []confirm.Message
	var places []int
	for i := range page {
		if count, exact := wire.Redeliveries(&page[i]); gone[i] || !exact || count < at {
			continue
		}
		m := Decode(page[i])
		p, failure := m.resting(wire.ParkedBudget(b.frameSize - len(headerRenewed) - 64))
		if failure != nil {
			err = failure
			continue
		}
		p.Headers[headerRenewed] = time.Now().UTC().Format(time.RFC3339Nano)
		copies, places = append(copies, confirm.Message{RoutingKey: s.dlq.Name, Publishing: p}), append(places, i)
	}
	for i, failure := range b.send(ctx, copies) {
		if gone[places[i]] = failure == nil; failure != nil {
			err = failure
		}
	}
	if err != nil {
		return fmt.Errorf("stopped reading %q: each look counts toward its delivery limit, if it has one, and a message could not be "+
			"replaced by a fresh copy (%w). Before you look again, give the management API's URL, which shows the limit, "+
			"or vouch that there is none (Config.NoDeliveryLimit, --no-delivery-limit)", s.dlq.Name, err)
	}
	return nil
}
