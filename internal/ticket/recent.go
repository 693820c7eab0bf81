package ticket

import (
	"encoding/binary"
	"encoding/json"
	"slices"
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

// ExpectRedeliveries begins a new channel.
func (b *Book) ExpectRedeliveries() {
	for i := range b.Recent {
		b.Recent[i].expected = true
	}
}

// Recall returns the number that a redelivered message was given on an earlier channel, or zero.
// Of equal messages the last comes first, as the likeliest to have no copy.
func (b *Book) Recall(fingerprint uint64) uint64 {
	for i, r := range slices.Backward(b.Recent) {
		if r.expected && r.fingerprint == fingerprint {
			b.Recent[i] = recent{fingerprint: fingerprint}
			return b.firstRecent() + uint64(i)
		}
	}
	return 0
}

// Acked notes the ack of the message that was given ticket n.
func (b *Book) Acked(n uint64) {
	if first := b.firstRecent(); n >= first && n <= b.Last {
		b.Recent[n-first].acked = time.Now()
	}
}

// ForgetAcked takes the time when a first delivery arrived, which shows that the channel was
// sound then and that its redeliveries are over.
func (b *Book) ForgetAcked(arrived time.Time) {
	for len(b.Recent) > 0 {
		first := b.Recent[0]
		if !first.expected && (first.acked.IsZero() || arrived.Sub(first.acked) < ackInDoubt && len(b.Recent) <= MaxAcksInDoubt) {
			return
		}
		b.Recent = b.Recent[1:]
	}
	b.Recent = nil
}
