package delivery

import (
	"cmp"
	"encoding/json"
	"math"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/millpond-go/millpond/internal/header"
)

const (
	maxReasonText = 6000 // room for a panic's stack
	maxNameText   = 255
	timeLayout    = "2006-01-02T15:04:05.000Z07:00"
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
	// Replayed is when the replay began that sent this copy back from the dead letters.
	Replayed time.Time
	// Schedule is set on a message that was published with a delay, so that it can be cancelled.
	Schedule string
	// OrderKey and Ticket are the message's place in an ordered queue, once its key has been blocked.
	OrderKey, Ticket string
}

// Failure is one failed call of a handler.
type Failure struct {
	At    time.Time `json:"at"`
	Error string    `json:"error"`
}

// Headers returns the record as text headers. A parked record includes Watermill's poison keys.
func (r Record) Headers() message.Metadata {
	headers := message.Metadata{header.Queue: r.Queue, header.Retries: strconv.Itoa(r.Retries)}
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
	setText := func(key, text string) {
		if text != "" {
			headers[key] = text
		}
	}
	setCount(header.PutOffs, r.PutOffs)
	setCount(header.Suspicions, r.Suspicions)
	setTime(header.FirstFailed, r.FirstFailed)
	setTime(header.LastFailed, r.LastFailed)
	setTime(header.Due, r.Due)
	setTime(header.Parked, r.Parked)
	setTime(header.Replayed, r.Replayed)
	setText(header.Schedule, r.Schedule)
	setText(header.OrderKey, r.OrderKey)
	setText(header.Ticket, r.Ticket)
	if history, err := json.Marshal(r.History); err == nil && len(r.History) > 0 {
		headers[header.History] = string(history)
	}
	switch {
	case !r.Parked.IsZero():
		headers[middleware.ReasonForPoisonedKey] = header.Clip(r.Reason, maxReasonText)
		headers[middleware.PoisonedHandlerKey] = header.Clip(r.Handler, maxNameText)
		headers[middleware.PoisonedTopicKey] = header.Clip(r.Topic, maxNameText)
		headers[middleware.PoisonedSubscriberKey] = header.Clip(r.Subscriber, maxNameText)
	case r.Reason != "":
		headers[header.GivenUp] = header.Clip(r.Reason, maxReasonText)
	}
	return headers
}

// ReadRecord reads a record from headers. Anyone can write a header, so junk reads as unset.
func ReadRecord(lookup func(key string) string) Record {
	// Most are absent, and a parser's error costs more than a parse.
	count := func(key string) int {
		n, _ := strconv.ParseInt(cmp.Or(lookup(key), "0"), 10, 32) // out of range gives the nearest limit
		return int(min(max(n, 0), math.MaxInt32/2))
	}
	instant := func(key string) (t time.Time) {
		if text := lookup(key); text != "" {
			t, _ = time.Parse(time.RFC3339, text)
		}
		return t
	}
	r := Record{
		Queue:       lookup(header.Queue),
		Retries:     count(header.Retries),
		FirstFailed: instant(header.FirstFailed),
		LastFailed:  instant(header.LastFailed),
		Due:         instant(header.Due),
		PutOffs:     count(header.PutOffs),
		Suspicions:  count(header.Suspicions),
		Reason:      lookup(header.GivenUp),
		Parked:      instant(header.Parked),
		Replayed:    instant(header.Replayed),
		Schedule:    header.Clip(lookup(header.Schedule), maxNameText),
		OrderKey:    header.Clip(lookup(header.OrderKey), maxNameText),
		Ticket:      header.Clip(lookup(header.Ticket), maxNameText),
	}
	if !r.Parked.IsZero() {
		r.Reason = lookup(middleware.ReasonForPoisonedKey)
		r.Handler = lookup(middleware.PoisonedHandlerKey)
		r.Topic = lookup(middleware.PoisonedTopicKey)
		r.Subscriber = lookup(middleware.PoisonedSubscriberKey)
	}
	var history []Failure
	if text := lookup(header.History); text != "" && json.Unmarshal([]byte(text), &history) == nil {
		for _, failure := range history[max(0, len(history)-header.MaxHistory):] {
			r.History = append(r.History, Failure{At: failure.At, Error: header.Clip(failure.Error, header.MaxHistoryText)})
		}
	}
	return r
}
