package scheduler

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/millpond-go/millpond/internal/ticket"
)

// Command carries out an operator's command, and returns once the store has its effect.
func (session *Session) Command(command ticket.Command) (ticket.Answer, error) {
	s := session.scheduler
	var answer ticket.Answer
	var saved chan struct{}
	s.update(func() {
		if s.session != session {
			return
		}
		for key, tickets := range command.GiveUp {
			if k := s.sequencer.keys[key]; k != nil && k.book != nil {
				k.giveUpTickets(tickets)
				k.changed() // even if they had been given up, as that may be unsaved
				saved = k.saved
			}
		}
		answer = s.sequencer.list(command)
	})
	if saved != nil {
		select {
		case <-saved:
		case <-session.ctx.Done():
		}
	}
	return answer, session.ctx.Err()
}

func (k *keyState) giveUpTickets(tickets []string) {
	for _, text := range tickets {
		if t := ticket.Parse(text); k.book.Knows(t) && t.Number >= k.book.Next {
			k.giveUp(t.Number, t.Number)
		}
	}
	k.giveTurn()
}

func (q *sequencer) list(command ticket.Command) ticket.Answer {
	answer := ticket.Answer{Total: len(q.blocked)}
	var chosen []*keyState
	for _, key := range command.Keys {
		if k := q.keys[key]; k != nil && k.book.Open() {
			chosen = append(chosen, k)
		}
	}
	if command.Keys == nil && command.List > 0 {
		chosen = slices.Collect(maps.Keys(q.blocked))
	}
	slices.SortFunc(chosen, func(a, b *keyState) int { return cmp.Or(a.book.Since.Compare(b.book.Since), cmp.Compare(a.key, b.key)) })
	for _, k := range chosen[:min(len(chosen), max(command.List, 0))] {
		b := k.book
		blocked := ticket.Blocked{Key: k.key, Since: b.Since, Error: b.Error, First: b.Ticket(b.Next).String(), Behind: b.Behind() + len(k.fresh), Parked: b.Parked}
		if !b.Parked && time.Now().Before(b.Resume) {
			blocked.Due = b.Resume
		}
		answer.Blocked = append(answer.Blocked, blocked)
	}
	return answer
}

// oldestBlocked is zero if no key is blocked.
func (q *sequencer) oldestBlocked() (oldest time.Time) {
	for k := range q.blocked {
		if oldest.IsZero() || k.book.Since.Before(oldest) {
			oldest = k.book.Since
		}
	}
	return oldest
}
