package console

import (
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/span"
)

// filterField is one box of the filter form.
type filterField struct {
	Name, Label, Example string
	// apply narrows a filter. A length of time counts back from now.
	apply func(f *deadletter.Filter, value string, now time.Time) error
}

var filterFields = []filterField{
	{"error", "Error contains", "", setText(func(f *deadletter.Filter) *string { return &f.Error })},
	{"body", "Body contains", "", setText(func(f *deadletter.Filter) *string { return &f.Body })},
	{"handler", "Handler", "", setText(func(f *deadletter.Filter) *string { return &f.Handler })},
	{"id", "Message ID", "", setText(func(f *deadletter.Filter) *string { return &f.MessageID })},
	{"correlation", "Correlation ID", "", setText(func(f *deadletter.Filter) *string { return &f.CorrelationID })},
	{"header", "Header", "name=value", setHeader},
	{orderKeyField, "Order key", "", setText(func(f *deadletter.Filter) *string { return &f.OrderKey })},
	{"within", "Parked since", "2 hours", setSince},
}

var (
	ownID           = regexp.MustCompile(`^[0-9a-fA-F]{16}$`)
	headerSeparator = regexp.MustCompile(`=|: `)
)

func setText(field func(*deadletter.Filter) *string) func(*deadletter.Filter, string, time.Time) error {
	return func(f *deadletter.Filter, value string, _ time.Time) error {
		*field(f) = value
		return nil
	}
}

func setHeader(f *deadletter.Filter, text string, _ time.Time) error {
	parts := headerSeparator.Split(text, 2)
	if slices.Contains(parts, "") {
		return fmt.Errorf("%.40q is not a header; write name=value, or a name alone for any value", text)
	}
	f.Headers = map[string]string{parts[0]: strings.Join(parts[1:], "")}
	return nil
}

// setSince takes a time with no zone as UTC, in which the pages show times.
func setSince(f *deadletter.Filter, text string, now time.Time) (err error) {
	f.Since, err = span.ParseMoment(text, now.UTC())
	return err
}

// selection is the messages that a URL is about.
type selection struct {
	Queue string
	// Waiting selects the messages that wait to return to it, in place of the parked ones.
	Waiting bool
	// Messages are the IDs of chosen messages. With any, the other fields only say which list to go back to.
	Messages []string
	// Cause is the key of a group of failures.
	Cause string
	// page counts from 0.
	page int
	// typed holds the filter form's values by name, none of them empty.
	typed map[string]string
}

func parseSelection(query url.Values) selection {
	s := selection{Queue: query.Get("queue"), Waiting: query.Has("waiting"), Cause: query.Get("cause"), typed: map[string]string{}}
	s.Messages = slices.Compact(slices.Sorted(slices.Values(query["message"])))
	if page, err := strconv.Atoi(strings.TrimSpace(query.Get("page"))); err == nil {
		s.page = max(page, 1) - 1
	}
	for _, field := range s.Fields() {
		value := query.Get(field.Name)
		if field.Name != orderKeyField { // whose spaces count
			value = strings.TrimSpace(value)
		}
		if value != "" {
			s.typed[field.Name] = value
		}
	}
	return s
}

// filter leaves out a field that is mistyped, and says so. The same now gives the same filter.
func (s selection) filter(now time.Time) (filter deadletter.Filter, mistyped error) {
	if len(s.Messages) > 0 {
		return deadletter.Filter{IDs: s.Messages}, nil
	}
	filter.Cause = s.Cause
	for _, field := range s.Terms() {
		if err := field.apply(&filter, field.Value, now); err != nil {
			mistyped = err
		}
	}
	// The CLI shows Millpond's own IDs, which people paste into the same box.
	if ownID.MatchString(filter.MessageID) {
		filter.IDs, filter.MessageID = []string{filter.MessageID}, ""
	}
	return filter, mistyped
}

// filledField is a box of the filter form with what was typed in it.
type filledField struct {
	filterField
	Value string
	Err   error
}

// Fields are all the boxes of the filter form.
func (s selection) Fields() (fields []filledField) {
	for _, field := range filterFields {
		switch {
		case s.Waiting && field.Name == "handler": // a waiting message names none
			continue
		case s.Waiting && field.Name == "within":
			field.Label = "Failed since"
		}
		filled := filledField{filterField: field, Value: s.typed[field.Name]}
		if filled.Value != "" {
			filled.Err = field.apply(&deadletter.Filter{}, filled.Value, time.Now())
		}
		fields = append(fields, filled)
	}
	return fields
}

// Terms are the boxes that are in use.
func (s selection) Terms() []filledField {
	return slices.DeleteFunc(s.Fields(), func(field filledField) bool { return field.Value == "" })
}

// Query is s as a link or a form carries it.
func (s selection) Query() url.Values {
	values := map[string]string{"queue": s.Queue, "cause": s.Cause}
	if maps.Copy(values, s.typed); s.page > 0 {
		values["page"] = strconv.Itoa(s.page + 1)
	}
	if s.Waiting {
		values["waiting"] = "1"
	}
	query := url.Values{"message": s.Messages}
	for name, value := range values {
		if value != "" {
			query.Set(name, value)
		}
	}
	return query
}

// Link is the relative URL of a view of s.
func (s selection) Link(view string) string {
	query := s.Query()
	if view != "" {
		query.Set("view", view)
	}
	return "?" + query.Encode()
}

// key is the same for two selections of the same messages.
func (s selection) key() string {
	if len(s.Messages) > 0 {
		s.Cause, s.typed = "", nil
	}
	return s.Page(1).Link("")
}

// readingKey is the same for all the selections that one snapshot serves.
func (s selection) readingKey() string { return s.Group("").key() }

// Narrowed reports whether s may leave out some of the queue's messages.
func (s selection) Narrowed() bool { return len(s.Messages)+len(s.typed)+len(s.Cause) > 0 }

// State is the word for its messages.
func (s selection) State() string {
	if s.Waiting {
		return "waiting"
	}
	return "parked"
}

// Noun is what one of its messages is called. Most pages are about parked ones, which need no adjective.
func (s selection) Noun() string {
	if s.Waiting {
		return "waiting message"
	}
	return "message"
}

// All is s with no filter, cause or chosen message.
func (s selection) All() selection { return selection{Queue: s.Queue, Waiting: s.Waiting} }

// AllParked is every parked message of the queue.
func (s selection) AllParked() selection { return selection{Queue: s.Queue} }

// AllWaiting is every waiting message of the queue.
func (s selection) AllWaiting() selection { return selection{Queue: s.Queue, Waiting: true} }

// Untyped is s with the filter form emptied.
func (s selection) Untyped() selection {
	s.typed = nil
	return s.List().Page(1)
}

// List is the list that s was chosen from.
func (s selection) List() selection {
	s.Messages = nil
	return s
}

// One is one message, chosen from the list s.
func (s selection) One(id string) selection {
	s.Messages = []string{id}
	return s
}

// Group is s narrowed to one cause, or widened to all by an empty key.
func (s selection) Group(key string) selection {
	s.Cause = key
	return s.Page(1)
}

// Page is s at a page of its list. The first is 1.
func (s selection) Page(n int) selection {
	s.page = n - 1
	return s
}
