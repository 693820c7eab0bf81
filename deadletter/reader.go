package deadletter

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

const (
	idleCheck = 500 * time.Millisecond
	// A batch is cut short after this many quiet checks: few if the queue is empty, more if it is only slow.
	idleChecksEmpty, idleChecks = 6, 30
	// The broker searches a channel's unacked messages on every ack, so none may hold many.
	// Each may hold more than the last, since channels are limited too.
	heldPerChannel, moreHeldPerChannel = 500, 20
)

// reader takes a queue's messages a batch at a time. What it does not ack stays with its channels.
//
// A quorum queue lets one consumer hold 2,000 messages, so each batch has a consumer of its own.
type reader struct {
	conn  *amqp091.Connection
	queue string
	ended chan *amqp091.Error

	// The anchor stays to the very end, to show others that the queue is being read.
	// The fence is there to be cancelled; see finish.
	anchor, fence pin
	shared        bool // another reader holds some of the messages

	channels []*amqp091.Channel // the batches'; the last is in use
	held     int                // by the last
	batches  int
}

func newReader(conn *amqp091.Connection, ch *amqp091.Channel, queue string) *reader {
	return &reader{
		conn: conn, queue: queue, ended: ch.NotifyClose(make(chan *amqp091.Error, 1)),
		anchor: pin{tag: "millpond-reader", ch: ch}, fence: pin{tag: "millpond-fence"},
	}
}

// take fills b with size messages, or fewer if no more come. It takes no context, since
// messages left on the way would have their delivery count raised unseen.
func (r *reader) take(b *batch, size int) (err error) {
	defer func() { err = r.explain(err) }()
	if r.fence.ch != nil && r.fence.ch.IsClosed() || slices.ContainsFunc(r.channels, (*amqp091.Channel).IsClosed) {
		// Its messages would be read twice.
		return errors.New("the broker took back messages that were being held, as it does after its consumer timeout")
	}
	for _, p := range []*pin{&r.anchor, &r.fence} {
		if p.wantsMessage() {
			if err := r.move(p, b); err != nil || p.held == 0 || b.len() == size {
				return err
			}
		}
	}
	ch, err := r.batchChannel()
	if err != nil {
		return err
	}
	r.batches++
	tag := "millpond-batch-" + strconv.Itoa(r.batches)
	deliveries, err := consume(ch, r.queue, tag, size-b.len())
	if err != nil {
		return err
	}
	if err := r.receive(deliveries, b, size); err != nil {
		return err
	}
	if err := ch.Cancel(tag, false); err != nil {
		return err
	}
	for d := range deliveries {
		b.add(d)
	}
	return nil
}

func (r *reader) batchChannel() (*amqp091.Channel, error) {
	if len(r.channels) == 0 || r.held >= heldPerChannel+moreHeldPerChannel*len(r.channels) {
		ch, err := r.conn.Channel()
		if err != nil {
			return nil, err
		}
		r.channels, r.held = append(r.channels, ch), 0
	}
	return r.channels[len(r.channels)-1], nil
}

// move gives a pin its next message, if one comes, and adds that to b.
func (r *reader) move(p *pin, b *batch) (err error) {
	if p.ch == nil {
		if p.ch, err = r.conn.Channel(); err != nil {
			return err
		}
	}
	arriving := r.anchor.deliveries == nil
	if err := p.advance(r.queue); err != nil {
		return err
	}
	if arriving { // two readers can both have found the queue free
		q, err := inspect(p.ch, r.queue)
		if err != nil {
			return err
		}
		r.shared = r.shared || q.Consumers > 1
	}
	n := b.len()
	if err = r.receive(p.deliveries, b, n+1); b.len() > n {
		p.held = b.messages[n].DeliveryTag
	}
	return err
}

func (r *reader) receive(deliveries <-chan amqp091.Delivery, b *batch, size int) error {
	quiet := time.NewTimer(idleCheck)
	defer quiet.Stop()
	for idle, limit := 0, idleChecks; b.len() < size && idle < limit; quiet.Reset(idleCheck) {
		select {
		case d, open := <-deliveries:
			if !open {
				return errors.New("the queue was deleted, or the connection was lost")
			}
			b.add(d)
			idle, limit = 0, idleChecks
		case <-quiet.C:
			q, err := inspect(r.anchor.ch, r.queue)
			if err != nil {
				return err
			}
			if idle++; q.Messages == 0 {
				limit = idleChecksEmpty
			}
		}
	}
	return nil
}

// ack removes the messages that are marked as gone. It must be given the last batch's, in order.
func (r *reader) ack(page []amqp091.Delivery, gone []bool) error {
	for _, p := range []*pin{&r.anchor, &r.fence} {
		if len(page) > 0 && page[0].ConsumerTag == p.tag {
			p.gone, page, gone = gone[0], page[1:], gone[1:]
		}
	}
	if len(page) > 0 && r.held == 0 && !slices.Contains(gone, false) {
		return r.explain(page[len(page)-1].Ack(true))
	}
	for i := range page {
		if !gone[i] {
			r.held++
		} else if err := page[i].Ack(false); err != nil {
			return r.explain(err)
		}
	}
	return nil
}

// finish makes sure of the acks, and lets go of the rest while the anchor still keeps others away.
func (r *reader) finish() (err error) {
	// The broker may hold acks back while a quorum queue is busy, and forget them if the
	// channel closes. A cancel waits until that queue has caught up.
	if len(r.channels) > 0 {
		_, err = inspect(r.channels[len(r.channels)-1], r.queue)
	}
	err = cmp.Or(err, r.fence.cancel())
	if r.anchor.held == 0 { // it would be sent one of those let go
		err = cmp.Or(err, r.anchor.cancel())
	}
	r.letGo()
	if r.anchor.gone { // or else its message returns as its channel closes, in one step
		err = cmp.Or(err, r.anchor.cancel())
	}
	return r.explain(err)
}

// letGo returns all that was not acked to the queue, but for the anchor's message.
func (r *reader) letGo() {
	if r.fence.ch != nil {
		_ = r.fence.ch.Close()
	}
	for _, ch := range r.channels {
		_ = ch.Close()
	}
}

func (r *reader) explain(err error) error {
	if err == nil {
		return nil
	}
	select {
	case why := <-r.ended:
		if why != nil {
			err = why
		}
	default:
	}
	return fmt.Errorf("read queue %q: %w", r.queue, err)
}
