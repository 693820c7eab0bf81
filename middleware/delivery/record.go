package delivery

import (
	"cmp"
	"encoding/json"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
)

// Header names are a stored format; docs/topology.md lists them.
const (
	headerQueue       = "millpond-queue"
	headerRetries     = "millpond-retries"
	headerFirstFailed = "millpond-first-failed"
	headerLastFailed  = "millpond-last-failed"
	headerHistory     = "millpond-history"
	headerDue         = "millpond-due"
	headerPutOffs     = "millpond-put-offs"
	headerSuspicions  = "millpond-suspicions"
	headerGivenUp     = "millpond-given-up"
	headerParked      = "millpond-parked"
	headerReplayed    = "millpond-replayed"
)

const (
	maxHistory     = 5
	maxHistoryText = 200
	maxReasonText  = 6000 // room for a panic's stack
	maxNameText    = 255
	bounceWindow   = 2 * time.Second
	timeLayout     = "2006-01-02T15:04:05.000Z07:00"
)

// Record is what Millpond remembers about a message. It travels in the message's headers.
type Record struct {
	// Queue is the work queue that the record belongs to.
	Queue string
	// Retries is how many retries the message has been given.
	Retries                 int
	FirstFailed, LastFailed time.Time
	// History holds the last five failures, oldest first.
	History []Failure
	// Due is when a waiting copy should return.
	Due time.Time
	// PutOffs counts the times in a row that the message was put off at no cost in retries.
	PutOffs int
	// Suspicions counts the times that the message was left unsettled, as after a crash.
	Suspicions int
	// Reason is why the message was given up. With Parked unset, it still awaits parking.
	Reason string
	// Parked, Handler, Topic and Subscriber say when and where it was given up.
	Parked                     time.Time
	Handler, Topic, Subscriber string
	// Replayed is when this copy was sent back from the dead letters.
	Replayed time.Time

	bounced bool
}

// Bounced reports that this queue gave the message up only moments ago. A poison action
// that routes back to its own queue would otherwise spin.
func (r Record) Bounced() bool { return r.bounced }

// Failure is one failed call of a handler.
type Failure struct {
	At    time.Time `json:"at"`
	Error string    `json:"error"`
}

// Failed returns the record with one more failure in it.
func (r Record) Failed(err error) Record {
	now := time.Now().UTC().Truncate(time.Millisecond)
	if r.FirstFailed.IsZero() {
		r.FirstFailed = now
	}
	r.LastFailed = now
	kept := r.History[max(0, len(r.History)-maxHistory+1):]
	r.History = append(kept[:len(kept):len(kept)], Failure{At: now, Error: clip(err.Error(), maxHistoryText)})
	r.PutOffs, r.Suspicions = 0, 0 // the handler ran, and the process survived it
	return r
}

// Headers returns the record as text headers. A parked record includes Watermill's poison keys.
func (r Record) Headers() message.Metadata {
	headers := message.Metadata{headerQueue: r.Queue, headerRetries: strconv.Itoa(r.Retries)}
	setCount := func(key string, n int) {
		if n > 0 {
			headers[key] = strconv.Itoa(n)
		}
	}
	setTime := func(key string, t time.Time) {
		if !t.IsZero() {
			headers[key] = t.UTC().Format(timeLayout)
		}
	}
	setCount(headerPutOffs, r.PutOffs)
	setCount(headerSuspicions, r.Suspicions)
	setTime(headerFirstFailed, r.FirstFailed)
	setTime(headerLastFailed, r.LastFailed)
	setTime(headerDue, r.Due)
	setTime(headerParked, r.Parked)
	setTime(headerReplayed, r.Replayed)
	if history, err := json.Marshal(r.History); err == nil && len(r.History) > 0 {
		headers[headerHistory] = string(history)
	}
	switch {
	case !r.Parked.IsZero():
		headers[middleware.ReasonForPoisonedKey] = clip(r.Reason, maxReasonText)
		headers[middleware.PoisonedHandlerKey] = clip(r.Handler, maxNameText)
		headers[middleware.PoisonedTopicKey] = clip(r.Topic, maxNameText)
		headers[middleware.PoisonedSubscriberKey] = clip(r.Subscriber, maxNameText)
	case r.Reason != "":
		headers[headerGivenUp] = clip(r.Reason, maxReasonText)
	}
	return headers
}

// ReadRecord reads a record from headers. Anyone can write a header, so junk reads as unset.
func ReadRecord(header func(key string) string) Record {
	// Most are absent, and a parser's error costs more than a parse.
	count := func(key string) int {
		n, _ := strconv.ParseInt(cmp.Or(header(key), "0"), 10, 32) // out of range gives the nearest limit
		return int(min(max(n, 0), math.MaxInt32/2))
	}
	instant := func(key string) (t time.Time) {
		if text := header(key); text != "" {
			t, _ = time.Parse(time.RFC3339, text)
		}
		return t
	}
	r := Record{
		Queue:       header(headerQueue),
		Retries:     count(headerRetries),
		FirstFailed: instant(headerFirstFailed),
		LastFailed:  instant(headerLastFailed),
		Due:         instant(headerDue),
		PutOffs:     count(headerPutOffs),
		Suspicions:  count(headerSuspicions),
		Reason:      header(headerGivenUp),
		Parked:      instant(headerParked),
		Replayed:    instant(headerReplayed),
	}
	if !r.Parked.IsZero() {
		r.Reason = header(middleware.ReasonForPoisonedKey)
		r.Handler = header(middleware.PoisonedHandlerKey)
		r.Topic = header(middleware.PoisonedTopicKey)
		r.Subscriber = header(middleware.PoisonedSubscriberKey)
	}
	var history []Failure
	if text := header(headerHistory); text != "" && json.Unmarshal([]byte(text), &history) == nil {
		for _, failure := range history[max(0, len(history)-maxHistory):] {
			r.History = append(r.History, Failure{At: failure.At, Error: clip(failure.Error, maxHistoryText)})
		}
	}
	return r
}

// ResumeRecord returns the record that a delivery from queue goes on with. A message
// from another queue, or one that was parked and moved back, starts afresh.
func ResumeRecord(queue string, header func(key string) string) Record {
	if header(headerQueue) != queue {
		return Record{Queue: queue}
	}
	r := ReadRecord(header)
	if !r.Parked.IsZero() {
		return Record{Queue: queue, bounced: time.Since(r.Parked).Abs() < bounceWindow}
	}
	return r
}

// IsBookkeeping reports whether a header is one that Millpond writes on a copy and
// hides from handlers. The cause stamp is not: it is part of the message.
func IsBookkeeping(key string) bool {
	return strings.HasPrefix(key, "millpond-") && key != CauseKey
}

// clip returns valid UTF-8 of at most limit bytes.
func clip(text string, limit int) string {
	const ellipsis = "…"
	text = strings.ToValidUTF8(text[:min(len(text), limit+1)], "\uFFFD")
	if len(text) <= limit {
		return text
	}
	return strings.ToValidUTF8(text[:limit-len(ellipsis)], "") + ellipsis
}
