package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/internal/span"
)

func (s *selection) filterFlags(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.Var((*filterText)(&s.filter.Cause), "cause", "only the group with this `KEY`, from summary")
	flags.Var((*filterText)(&s.filter.Handler), "handler", "only what the handler with this `NAME` gave up")
	flags.Var((*filterText)(&s.filter.Error), "error", "only reasons that contain this `TEXT`")
	flags.Var((*filterText)(&s.filter.Queue), "work-queue", "only the work queue with this `NAME`, where several share QUEUE")
	flags.Var((*filterText)(&s.filter.CorrelationID), "correlation-id", "only messages with this correlation `ID`")
	flags.Var((*filterText)(&s.filter.MessageID), "message-id", "only messages with this AMQP message `ID` or Watermill UUID")
	flags.Var((*headerFilter)(&s.filter.Headers), "header", "only messages with this header, as `NAME=VALUE`, or NAME for any value; may be repeated")
	flags.Var((*filterText)(&s.filter.Body), "body-contains", "only bodies that contain this `TEXT`")
	flags.Var((*exactText)(&s.filter.OrderKey), "order-key", "only messages of this `KEY` of an ordered queue, exactly")
	flags.Var((*moment)(&s.filter.Since), "since", "only what was parked since: 2h or '90 minutes' (ago), 2006-01-02, '2006-01-02 15:04' or RFC 3339")
	flags.Var((*moment)(&s.filter.Until), "until", "only what was parked before; as --since")
	flags.IntVar(&s.filter.Limit, "limit", 0, "stop after `N` messages")
}

// exactText is a flag whose spaces count.
type exactText string

func (t *exactText) String() string { return string(*t) }
func (t *exactText) Type() string   { return "string" }

func (t *exactText) Set(text string) error {
	if *t != "" { // to keep only the last would select messages that the first leaves out
		return errors.New("it was given twice")
	}
	*t = exactText(text)
	return nil
}

// filterText is trimmed, so that a blank one is refused as an empty one is.
type filterText string

func (t *filterText) String() string { return string(*t) }
func (t *filterText) Type() string   { return "string" }

func (t *filterText) Set(text string) error { return (*exactText)(t).Set(strings.TrimSpace(text)) }

type headerFilter map[string]string

func (h *headerFilter) String() string { return "" }
func (h *headerFilter) Type() string   { return "header" }

func (h *headerFilter) Set(text string) error {
	name, value, hasValue := cutHeader(text)
	if _, repeated := (*h)[name]; repeated {
		return fmt.Errorf("header %q was given twice", name)
	}
	if name == "" || (hasValue && value == "") {
		return errors.New("write NAME=VALUE, or NAME alone for any value")
	}
	if *h == nil {
		*h = headerFilter{}
	}
	(*h)[name] = value
	return nil
}

// cutHeader reads "NAME=VALUE", or "NAME: VALUE" as curl takes it.
func cutHeader(text string) (name, value string, hasValue bool) {
	name, value, hasValue = strings.Cut(text, "=")
	if strings.Contains(name, ": ") || (!hasValue && strings.Contains(name, ":")) {
		name, value, hasValue = strings.Cut(text, ":")
	}
	return strings.TrimSpace(name), strings.TrimSpace(value), hasValue
}

// moment is a time as a flag. "2h" is fixed to an instant as the command line is read. A time
// with no zone is local, as in the tables.
type moment time.Time

func (m *moment) String() string { return "" }
func (m *moment) Type() string   { return "TIME" }

func (m *moment) Set(text string) error {
	t, err := span.ParseMoment(text, time.Now())
	*m = moment(t)
	return err
}
