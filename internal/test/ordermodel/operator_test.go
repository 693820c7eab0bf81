package ordermodel

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/ticket"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// These need the world's lock.

// replay sends some of the dead letters back, in any order and not all at once.
func (w *world) replay(share float64) {
	stamp := time.Now()
	w.parked = slices.DeleteFunc(w.parked, func(s stored) bool {
		if !w.chance(share) {
			return false
		}
		w.waiting++
		time.AfterFunc(w.upTo(300*ms), func() {
			defer w.lock()()
			w.logf("%s is replayed", s)
			if s.successes > 0 && time.Since(s.handled) > lostAfter-time.Second {
				w.excuse(s.job, "has a second dead letter, which may have outlasted its book")
			}
			parked := s.record()
			s.headers = delivery.Record{Queue: queueName, Replayed: stamp, OrderKey: parked.OrderKey, Ticket: parked.Ticket}.Headers()
			w.waiting--
			w.publish(s)
		})
		return true
	})
}

// purge deletes a dead letter, and has it give up its place.
func (w *world) purge() {
	if len(w.parked) > 0 {
		i := w.intN(len(w.parked))
		s := w.parked[i]
		w.parked, s.gone = slices.Delete(w.parked, i, i+1), true
		w.giveUp(s)
	}
}

// skip has a message give up its place, wherever it is.
func (w *world) skip() {
	if len(w.copies) > 0 {
		w.giveUp(w.copies[max(0, len(w.copies)-1-w.intN(10))])
	}
}

// skipMissing skips the messages that are missing from among the dead letters.
// Their key cannot tell that from a replay that has left them out. No message may be on its way.
func (w *world) skipMissing() {
	if !w.storeForgot && !w.vanishes {
		return
	}
	records, _ := w.orders.Load(context.Background(), queueName)
	for name, record := range records {
		var book ticket.Book
		if json.Unmarshal(record, &book) != nil || !book.Parked {
			continue
		}
		key, lowest := strings.TrimPrefix(name, "key:"), uint64(0)
		for _, s := range w.parked {
			if t := ticket.Parse(s.record().Ticket); book.Knows(t) && t.Number >= book.Next && (lowest == 0 || t.Number < lowest) {
				lowest = t.Number
			}
		}
		for n := book.Next; n < lowest; n++ {
			w.command(key, book.Ticket(n).String())
		}
	}
}

func (w *world) giveUp(s stored) {
	w.excuse(s.job, "is given up by an operator")
	w.command(s.key, s.record().Ticket)
}

// command offers a give-up to each owner in turn until one answers, as its queue would.
func (w *world) command(key, givenUp string) {
	w.logf("an operator gives up ticket %s of %s", givenUp, key)
	command := ticket.Command{GiveUp: map[string][]string{key: {givenUp}}}
	w.waiting++
	w.running.Go(func() {
		for done := false; !done; time.Sleep(100 * ms) {
			unlock := w.lock()
			owner := w.owner
			done = w.over
			unlock()
			if owner != nil {
				_, err := owner.session.Command(command)
				done = done || err == nil
			}
		}
		defer w.lock()()
		w.waiting--
	})
}
