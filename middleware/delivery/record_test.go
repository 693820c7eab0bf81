package delivery_test

import (
	"errors"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// Messages with these headers are waiting in users' brokers.
func TestTheStoredFormOfARecord(t *testing.T) {
	at := time.Date(2026, 1, 2, 3, 4, 5, 6e6, time.UTC)
	const stamp = "2026-01-02T03:04:05.006Z"
	waiting := delivery.Record{
		Queue: "orders", Retries: 2, FirstFailed: at, LastFailed: at, Due: at, Replayed: at, PutOffs: 3, Suspicions: 1,
		History: []delivery.Failure{{At: at, Error: "boom"}}, Reason: "boom",
	}
	parked := delivery.Record{Queue: "orders", Reason: "boom", Parked: at, Handler: "billing", Topic: "topic", Subscriber: "sub"}
	for record, headers := range map[*delivery.Record]message.Metadata{
		&waiting: {
			"millpond-queue": "orders", "millpond-retries": "2", "millpond-first-failed": stamp, "millpond-last-failed": stamp,
			"millpond-due": stamp, "millpond-replayed": stamp, "millpond-put-offs": "3", "millpond-suspicions": "1",
			"millpond-history": `[{"at":"` + stamp + `","error":"boom"}]`, "millpond-given-up": "boom",
		},
		&parked: {
			"millpond-queue": "orders", "millpond-retries": "0", "millpond-parked": stamp,
			"reason_poisoned": "boom", "handler_poisoned": "billing", "topic_poisoned": "topic", "subscriber_poisoned": "sub",
		},
	} {
		assert.Equal(t, headers, record.Headers())
		assert.Equal(t, *record, delivery.ReadRecord(headers.Get))
	}
	assert.Equal(t, waiting, scheduler.Resume("orders", waiting.Headers().Get).Record)
	assert.Equal(t, delivery.Record{Queue: "other"}, scheduler.Resume("other", waiting.Headers().Get).Record)
	assert.Equal(t, delivery.Record{Queue: "orders"}, scheduler.Resume("orders", parked.Headers().Get).Record)
}

func FuzzRecordHeaders(f *testing.F) {
	f.Add("-3", `[{"at":"2027-01-02T03:04:05Z","error":"x"}]`, "2027-01-02T03:04:05+01:00", "\xffboom")
	f.Add("99999999999999999999", "[null]", "junk", "")
	f.Fuzz(func(t *testing.T, count, history, instant, text string) {
		record := scheduler.WithFailure(scheduler.Resume("q", message.Metadata{
			"millpond-queue": "q", "millpond-retries": count, "millpond-put-offs": count, "millpond-history": history,
			"millpond-first-failed": instant, "millpond-given-up": text,
		}.Get).Record, errors.New(text))
		require.GreaterOrEqual(t, record.Retries, 0)

		size := 0
		for key, value := range record.Headers() {
			require.True(t, utf8.ValidString(value), key)
			size += len(key) + len(value)
		}
		require.Less(t, size, 14_000)
		require.Equal(t, record.Retries, delivery.ReadRecord(record.Headers().Get).Retries)
	})
}
