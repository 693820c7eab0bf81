package ticket

import (
	"encoding/binary"
	"encoding/json"
	"time"
)

// An ack is taken to have reached the broker after this long, or after this many more.
const (
	ackInDoubt     = time.Second
	MaxAcksInDoubt = 1024
)

// Recent has the fingerprints of the messages with a book's last tickets, for as long as the
// broker may deliver them again as they first came. They then get the same tickets, so that a
// crash between the store, the copy and the ack leaves no gap and changes no order.
type Recent []recent

type recent struct {
	fingerprint uint64
	acked       time.Time
	// expected marks one that was issued on an earlier channel, and has not come again.
	expected bool
}

// MarshalJSON packs the fingerprints, of which there can be thousands.
func (r Recent) MarshalJSON() ([]byte, error) {
	packed := make([]byte, 0, 8*len(r))
	for _, entry := range r {
		packed = binary.BigEndian.AppendUint64(packed, entry.fingerprint)
	}
	return json.Marshal(packed)
}

// UnmarshalJSON implements [json.Unmarshaler].
func (r *Recent) UnmarshalJSON(data []byte) error {
	var packed []byte
	err := json.Unmarshal(data, &packed)
	for ; len(packed) >= 8; packed = packed[8:] {
		*r = append(*r, recent{fingerprint: binary.BigEndian.Uint64(packed)})
	}
	return err
}

func (b *Book) firstRecent() uint64 { return b.Last + 1 - uint64(len(b.Recent)) }

// unreturned is a ticket whose message may never have been acked, and did not come with its channel's
// redeliveries. A quorum queue keeps what a cancelled consumer had for as long as that one's node is dead.
type unreturned struct {
	recent
	number uint64
}

// ExpectRedeliveries begins a new channel.
func (b *Book) ExpectRedeliveries() {
	b.expects = true
	for i := range b.Recent {
		b.Recent[i].expected = true
	}
	for i := range b.unreturned {
		b.unreturned[i].expected = true
	}
}

// Recall returns the number that a redelivered message was given on an earlier channel, or zero.
// Of equal messages it takes the first that has no copy, or else the last, of the unacked if there are any.
func (b *Book) Recall(fingerprint uint64) (number uint64) {
	var found *recent
	consider := func(r *recent, n uint64) {
		if !r.expected || r.fingerprint != fingerprint || b.Uncopied.Has(number) {
			return
		}
		if found == nil || r.acked.IsZero() || !found.acked.IsZero() {
			found, number = r, n
		}
	}
	for i := range b.unreturned {
		consider(&b.unreturned[i].recent, b.unreturned[i].number)
	}
	for i := range b.Recent {
		consider(&b.Recent[i], b.firstRecent()+uint64(i))
	}
	if found != nil {
		*found = recent{fingerprint: fingerprint}
	}
	return number
}

// Acked notes the ack of the message that was given ticket n.
func (b *Book) Acked(n uint64) {
	if first := b.firstRecent(); n >= first && n <= b.Last {
		b.Recent[n-first].acked = time.Now()
	}
}

// EndRedeliveries follows a first delivery. The first time on a channel, it returns the tickets
// that have no copy, and whose messages have not come again.
func (b *Book) EndRedeliveries() (missing []uint64) {
	for len(b.unreturned) > 0 && b.unreturned[0].number < b.Next {
		b.unreturned = b.unreturned[1:]
	}
	for i := 0; b.expects && i < len(b.Recent); i++ {
		if n := b.firstRecent() + uint64(i); b.Recent[i].expected && b.Uncopied.Has(n) {
			missing = append(missing, n)
		}
	}
	b.expects = false
	return missing
}

// ForgetAcked takes the time when a first delivery arrived, which shows that the channel was sound then.
func (b *Book) ForgetAcked(arrived time.Time) {
	for len(b.Recent) > 0 {
		first := b.Recent[0]
		if !first.expected && (first.acked.IsZero() || arrived.Sub(first.acked) < ackInDoubt && len(b.Recent) <= MaxAcksInDoubt) {
			return
		}
		if first.acked.IsZero() {
			b.unreturned = append(b.unreturned, unreturned{first, b.firstRecent()})
		}
		b.Recent = b.Recent[1:]
	}
	b.Recent = nil
}
