package ticket

import (
	"crypto/rand"
	"slices"
	"sort"
	"time"
)

// maxPastRuns bounds what is remembered of tickets whose messages were handled.
const maxPastRuns = 32

// Book is the record of one key's tickets. While it is open the key is blocked: the message with
// ticket Next must run before any other. A closed book is kept for a while, to know duplicates.
type Book struct {
	Next uint64 `json:"next"`
	Last uint64 `json:"last"`
	// Runs are the tickets that count, in order. One that was given up is in none.
	Runs   []Run  `json:"runs"`
	Recent Recent `json:"recent,omitzero"`
	// Uncopied are the tickets yet to have their turn whose only message is the one that they were
	// issued to. It is not acked until the store has the book without its ticket here.
	Uncopied Numbers `json:"uncopied,omitempty"`
	// MayBeShared says that two equal messages with no ID may have been given one ticket.
	MayBeShared bool `json:"may_be_shared,omitzero"`

	// Parked says that the first is parked and no replay is under way.
	Parked bool `json:"parked,omitzero"`
	// LastParked is the highest ticket whose message has been parked.
	LastParked uint64 `json:"last_parked,omitzero"`

	Since time.Time `json:"since"`
	Error string    `json:"error,omitzero"`
	// Resume is when the first is due, or else when the key last moved.
	Resume time.Time `json:"resume"`
	// LastDue is when every copy that has been sent to wait is due.
	LastDue time.Time `json:"last_due,omitzero"`
	// Replay is the stamp of the last replay that has brought the first.
	Replay time.Time `json:"replay,omitzero"`

	Backlogs []Backlog `json:"backlogs,omitempty"`
	// KeepUntil is when no second copy can be left in a backlog queue.
	KeepUntil time.Time `json:"keep_until,omitzero"`

	series     string // of the tickets that this process issues
	unreturned []unreturned
	expects    bool // redeliveries
}

// Run is tickets of one series with consecutive numbers.
type Run struct {
	Series string `json:"series"`
	From   uint64 `json:"from"`
	To     uint64 `json:"to"`
}

// NewBook returns a closed book.
func NewBook() *Book { return &Book{Next: 1} }

// Valid reports whether a book that was read from a store can be used.
func (b *Book) Valid() bool {
	isBad := func(in Backlog) bool { return len(in.Tickets) == 0 }
	return b.Next > 0 && uint64(len(b.Recent)) <= b.Last && !slices.ContainsFunc(b.Backlogs, isBad)
}

// Open reports whether some ticket has yet to have its turn. A nil book is closed.
func (b *Book) Open() bool { return b != nil && b.Next <= b.Last }

// Issue returns the next number, for a message with this fingerprint.
func (b *Book) Issue(fingerprint uint64) uint64 {
	if b.series == "" {
		b.series = rand.Text()[:13]
	}
	b.Last++
	if n := len(b.Runs); n > 0 && b.Runs[n-1].Series == b.series && b.Runs[n-1].To == b.Last-1 {
		b.Runs[n-1].To = b.Last
	} else {
		b.Runs = append(b.Runs, Run{b.series, b.Last, b.Last})
	}
	b.Recent = append(b.Recent, recent{fingerprint: fingerprint})
	b.Uncopied = b.Uncopied.With(b.Last)
	return b.Last
}

// runFrom returns the index of the first run that ends at n or later.
func (b *Book) runFrom(n uint64) int {
	return sort.Search(len(b.Runs), func(i int) bool { return b.Runs[i].To >= n })
}

// Ticket returns the ticket with this number, or none if it does not count.
func (b *Book) Ticket(n uint64) Ticket {
	if i := b.runFrom(n); i < len(b.Runs) && b.Runs[i].From <= n {
		return Ticket{b.Runs[i].Series, n}
	}
	return Ticket{}
}

// Knows reports whether t is one of the book's that counts. A nil book knows none.
func (b *Book) Knows(t Ticket) bool { return b != nil && t.Number > 0 && b.Ticket(t.Number) == t }

// Handled moves on from the first. Another copy with its ticket is then a duplicate.
func (b *Book) Handled() {
	b.Next++
	b.skipGaps()
}

// GiveUp takes the places of the tickets from one number to another away. A message that
// still has one is then a new message, and never a duplicate.
func (b *Book) GiveUp(from, to uint64) {
	i, j := b.runFrom(from), b.runFrom(to+1)
	var kept []Run
	if i < len(b.Runs) && b.Runs[i].From < from {
		kept = append(kept, Run{b.Runs[i].Series, b.Runs[i].From, from - 1})
	}
	if j < len(b.Runs) {
		b.Runs[j].From = max(b.Runs[j].From, to+1)
	}
	b.Runs, b.Uncopied = slices.Replace(b.Runs, i, j, kept...), b.Uncopied.Without(from, to)
	b.skipGaps()
}

func (b *Book) skipGaps() {
	i := b.runFrom(b.Next)
	if i < len(b.Runs) {
		b.Next = max(b.Next, b.Runs[i].From)
	} else {
		b.Next = b.Last + 1
	}
	b.Runs, b.Uncopied = b.Runs[max(0, i-maxPastRuns):], b.Uncopied.Without(0, b.Next-1)
	b.Parked = b.Parked && b.Next <= b.LastParked
}

// Behind is how many messages wait behind the first.
func (b *Book) Behind() int {
	n := -1
	for _, run := range b.Runs[b.runFrom(b.Next):] {
		n += int(run.To - max(run.From, b.Next) + 1)
	}
	return max(n, 0)
}
