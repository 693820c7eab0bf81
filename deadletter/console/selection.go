package console

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/span"
)

// selection is the messages that a URL is about.
type selection struct {
	Queue string
	// Message is the ID of just one. The other fields are the filter form's, and a group's key.
	Message                           string
	Cause, Error, Handler, ID, Within string

	summary bool // in the key of a look: groups are wanted, not messages
}

func (s *selection) fields() map[string]*string {
	return map[string]*string{
		"queue": &s.Queue, "message": &s.Message,
		"cause": &s.Cause, "error": &s.Error, "handler": &s.Handler, "id": &s.ID, "within": &s.Within,
	}
}

func parseSelection(query url.Values) (selection, error) {
	var s selection
	for name, field := range s.fields() {
		*field = query.Get(name)
	}
	s.ID, s.Within = strings.TrimSpace(s.ID), strings.TrimSpace(s.Within)
	if within, err := span.Parse(s.Within); s.Within != "" && (err != nil || within <= 0) {
		return s, refusal{http.StatusBadRequest, fmt.Sprintf("%q is not a length of time; write it as 30m, 2h or 7d.", s.Within)}
	}
	return s, nil
}

func (s selection) filter() deadletter.Filter {
	if s.Message != "" {
		return deadletter.Filter{IDs: []string{s.Message}, Limit: 1}
	}
	filter := deadletter.Filter{Cause: s.Cause, Error: s.Error, Handler: s.Handler}
	if s.ID != "" {
		filter.IDs = []string{s.ID}
	}
	if within, err := span.Parse(s.Within); err == nil && s.Within != "" {
		filter.Since = time.Now().Add(-within)
	}
	return filter
}

// Link is the relative URL of a view of s.
func (s selection) Link(view string) string {
	query := url.Values{}
	for name, field := range s.fields() {
		if *field != "" {
			query.Set(name, *field)
		}
	}
	if view != "" {
		query.Set("view", view)
	}
	return "?" + query.Encode()
}

// All is every message of the queue.
func (s selection) All() selection { return selection{Queue: s.Queue} }

// One is one message of the queue.
func (s selection) One(id string) selection { return selection{Queue: s.Queue, Message: id} }

// Group is s narrowed to one cause, or widened to all by an empty key.
func (s selection) Group(key string) selection {
	s.Cause = key
	return s
}

// Filtered reports whether the filter form is in use.
func (s selection) Filtered() bool { return s.Error+s.Handler+s.ID+s.Within != "" }
