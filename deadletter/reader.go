package deadletter

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

const (
	idleCheck = 500 * time.Millisecond
	// A batch is cut short after this many quiet checks: few if the queue is empty, more if it is only slow.
	idleChecksEmpty, idleChecks = 6, 30
	// The broker searches a channel's unacked messages on every ack, so none may hold many.
	// Each may hold more than the last, since channels are limited too.
	heldPerChannel, moreHeldPerChannel = 500, 20
)

var errTakenBack = errors.New("the broker took back the messages that were being held, as it does after its consumer timeout or when the queue is deleted; run it again for the rest")

// reader takes a queue's messages a batch at a time. What it does not ack stays with its channels.
//
// A quorum queue lets one consumer hold 2,000 messages, so each batch has a consumer of its own.
type reader struct {
	conn  *amqp091.Connection
	queue string

	// The anchor stays to the very end, to show others that the queue is being read.
	// The fence is there to be cancelled; see finish.
	anchor, fence holdingConsumer
	shared        bool // another reader holds some of the messages

	channels []*holdingChannel // all that it has opened
	current  *holdingChannel   // the last batch's
	held     int               // by current
	batches  int
	unacked  []amqp091.Delivery // messages of a batch that were to be removed, and were not
}

func newReader(conn *amqp091.Connection, queue string) *reader {
	return &reader{conn: conn, queue: queue, anchor: holdingConsumer{tag: "millpond-reader"}, fence: holdingConsumer{tag: "millpond-fence"}}
}

func (r *reader) holders() []*holdingConsumer { return []*holdingConsumer{&r.anchor, &r.fence} }

// take fills b with size messages, or fewer if no more come. It takes no context, since
// messages left on the way would have their delivery count raised unseen.
func (r *reader) take(b *batch, size int) error {
	// What the broker took back would be read twice.
	if r.lostMessages() {
		return r.explain(errTakenBack)
	}
	err := r.fill(b, size)
	if err == nil && r.lostMessages() {
		err = errTakenBack
	}
	return r.explain(err)
}

func (r *reader) lostMessages() bool {
	return r.anchor.ended() || r.fence.ended() || slices.ContainsFunc(r.channels, (*holdingChannel).IsClosed)
}

func (r *reader) fill(b *batch, size int) error {
	for _, c := range r.holders() {
		if c.wantsMessage() {
			if err := r.move(c, b); err != nil || c.held == 0 || b.len() == size {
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
	deliveries, err := link.Consume(ch.Channel, r.queue, tag, size-b.len())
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

func (r *reader) batchChannel() (*holdingChannel, error) {
	if r.current == nil || r.held >= heldPerChannel+moreHeldPerChannel*len(r.channels) {
		ch, err := r.openChannel()
		if err != nil {
			return nil, err
		}
		r.current, r.held = ch, 0
	}
	return r.current, nil
}

func (r *reader) openChannel() (*holdingChannel, error) {
	ch, err := openHoldingChannel(r.conn)
	if err == nil {
		r.channels = append(r.channels, ch)
	}
	return ch, err
}

// move gives a holding consumer its next message, if one comes, and adds that to b.
func (r *reader) move(c *holdingConsumer, b *batch) (err error) {
	if c.ch == nil {
		if c.ch, err = r.openChannel(); err != nil {
			return err
		}
	}
	arriving := r.anchor.deliveries == nil
	if err := c.advance(r.queue); err != nil {
		return err
	}
	if arriving { // two readers can both have found the queue free
		q, err := inspect(c.ch.Channel, r.queue)
		if err != nil {
			return err
		}
		r.shared = r.shared || q.Consumers > 1
	}
	n := b.len()
	if err = r.receive(c.deliveries, b, n+1); b.len() > n {
		c.held = b.messages[n].DeliveryTag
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
			q, err := inspect(r.anchor.ch.Channel, r.queue)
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
	for _, c := range r.holders() {
		if len(page) > 0 && page[0].ConsumerTag == c.tag {
			if gone[0] {
				c.gone = new(page[0])
			}
			page, gone = page[1:], gone[1:]
		}
	}
	var removed []amqp091.Delivery
	for i := range page {
		if gone[i] {
			removed = append(removed, page[i])
		}
	}
	if r.held += len(page) - len(removed); len(removed) == 0 {
		return nil
	}
	err := r.current.remove(removed, r.held == 0)
	if err != nil {
		r.unacked = removed
	}
	return r.explain(err)
}

// finish makes sure of the acks, and lets go of the rest while the anchor still keeps others away.
func (r *reader) finish() (err error) {
	// The broker may hold acks back while a quorum queue is busy, and forget them if the
	// channel closes. A cancel waits until that queue has caught up.
	err = r.fence.cancel()
	if r.anchor.held == 0 { // it would be sent one of those let go
		err = cmp.Or(err, r.anchor.cancel())
	}
	for _, ch := range r.channels {
		if ch != r.anchor.ch {
			_ = ch.Close()
		}
	}
	if r.anchor.gone != nil { // or else its message returns as its channel closes, in one step
		err = cmp.Or(err, r.anchor.cancel())
	}
	if r.anchor.ch != nil {
		_ = r.anchor.ch.Close()
	}
	return r.explain(err)
}

// leftovers are the IDs of the messages that were to be removed and that the consumer timeout
// put back. After a lost connection it is unknown which acks arrived, so there are none.
func (r *reader) leftovers() (ids []string) {
	if !r.timedOut() || r.conn.IsClosed() {
		return nil
	}
	for _, d := range r.unacked {
		ids = append(ids, Decode(d).ID)
	}
	for _, c := range r.holders() {
		if c.gone != nil {
			ids = append(ids, Decode(*c.gone).ID)
		}
	}
	return ids
}

func (r *reader) timedOut() bool {
	why := r.whyClosed()
	return why != nil && why.Code == amqp091.PreconditionFailed && strings.Contains(why.Reason, "timed out")
}

func (r *reader) whyClosed() *amqp091.Error {
	for _, ch := range r.channels {
		if why := ch.whyClosed(); why != nil {
			return why
		}
	}
	return nil
}

func (r *reader) explain(err error) error {
	switch why := r.whyClosed(); {
	case err == nil:
		return nil
	case r.timedOut():
		err = errTakenBack
	case why != nil:
		err = why
	}
	return fmt.Errorf("read queue %q: %w", r.queue, err)
}
