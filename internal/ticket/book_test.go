package ticket

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// bookOf has a ticket for each fingerprint, and returns them by number.
func bookOf(fingerprints ...uint64) (*Book, []Ticket) {
	b, tickets := NewBook(), []Ticket{{}}
	for _, fingerprint := range fingerprints {
		tickets = append(tickets, b.Ticket(b.Issue(fingerprint)))
	}
	return b, tickets
}

func reloaded(t *testing.T, b *Book) *Book {
	record, err := json.Marshal(b)
	require.NoError(t, err)
	again := NewBook()
	require.NoError(t, json.Unmarshal(record, again))
	return again
}

func TestABookClosesAtItsLastTicketAndStillKnowsThem(t *testing.T) {
	b, tickets := bookOf(10, 20)
	assert.Equal(t, 1, b.Behind())
	b.Handled()
	assert.True(t, b.Open())
	b.Handled()
	assert.False(t, b.Open())
	assert.Zero(t, b.Behind())
	assert.True(t, b.Knows(tickets[1]))
	assert.False(t, b.Knows(Ticket{}))
}

func TestATicketThatIsGivenUpIsPassedAndNeverTakenForHandled(t *testing.T) {
	b, tickets := bookOf(1, 2, 3, 4, 5, 6)
	b.GiveUp(2, 3)
	b.GiveUp(5, 5)
	assert.Equal(t, 2, b.Behind())
	var turns []uint64
	for ; b.Open(); b.Handled() {
		turns = append(turns, b.Next)
	}
	assert.Equal(t, []uint64{1, 4, 6}, turns)
	for n, known := range []bool{false, true, false, false, true, false, true} {
		assert.Equal(t, known, b.Knows(tickets[n]), "ticket %d", n)
	}
}

func TestABookStaysParkedUntilItsLastParkedTicketIsGivenUp(t *testing.T) {
	b, _ := bookOf(1, 2, 3)
	b.Parked, b.LastParked = true, 2
	b.GiveUp(1, 1)
	assert.True(t, b.Parked)
	b.GiveUp(2, 2)
	assert.False(t, b.Parked)
}

func TestABookThatIsRolledBackDoesNotIssueALostTicketAgain(t *testing.T) {
	b, tickets := bookOf(1)
	rolledBack := reloaded(t, b)
	lost := b.Ticket(b.Issue(2))
	assert.Equal(t, lost.Number, rolledBack.Issue(3))
	assert.False(t, rolledBack.Knows(lost))
	assert.True(t, rolledBack.Knows(tickets[1]))
}

func TestARedeliveryRecallsEachTicketOnceAndThoseWithNoCopyFirst(t *testing.T) {
	b, _ := bookOf(10, 20, 10, 10, 10)
	b.Uncopied = Numbers{{3, 4}}
	assert.Zero(t, b.Recall(10), "on the channel that it was issued on")
	b = reloaded(t, b)
	b.ExpectRedeliveries()
	assert.Equal(t, []uint64{3, 4, 5, 1, 0}, []uint64{b.Recall(10), b.Recall(10), b.Recall(10), b.Recall(10), b.Recall(10)})
	assert.Equal(t, []uint64{0, 2}, []uint64{b.Recall(30), b.Recall(20)})
}

func TestAFingerprintIsKeptUntilADeliveryShowsThatItsAckArrived(t *testing.T) {
	b, _ := bookOf(10, 20)
	before := time.Now()
	b.Acked(1)
	b.ForgetAcked(before)
	assert.Len(t, b.Recent, 2)
	b.ForgetAcked(time.Now().Add(ackInDoubt))
	b.ExpectRedeliveries()
	assert.Equal(t, []uint64{0, 2}, []uint64{b.Recall(10), b.Recall(20)})
}
