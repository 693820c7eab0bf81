package console

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/wire"
)

// field is one property or header. Type is set unless the value is a string.
type field struct{ Name, Value, Type string }

// detail is all that a page shows of one message.
type detail struct {
	listed
	Content            body
	Properties, Fields []field
}

func (c *Console) showMessage(w http.ResponseWriter, r *http.Request, s selection) error {
	ctx, cancel := context.WithTimeout(r.Context(), lookPatience)
	defer cancel()
	m, err := c.message(ctx, s)
	page := struct {
		Err    error
		Detail *detail
	}{Err: err}
	if m != nil {
		page.Detail = &detail{*m, formatBody(m.Body), properties(m.Message), headers(m.Message)}
	}
	return c.show(w, "message", s, page)
}

// sendBody never lets a browser render the bytes, whatever type the message claims.
func (c *Console) sendBody(w http.ResponseWriter, r *http.Request, s selection) error {
	m, err := c.message(r.Context(), s)
	if m == nil {
		return cmp.Or[error](err, refusal{http.StatusServiceUnavailable, "The console is busy reading. Try again in a moment."})
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", `attachment; filename="`+m.ID+`.bin"`)
	_, _ = w.Write(m.Body)
	return nil
}

// message returns nil, and no error, if the search takes longer than ctx.
func (c *Console) message(ctx context.Context, s selection) (*listed, error) {
	if s.Message == "" {
		return nil, refusal{http.StatusBadRequest, "The link names no message."}
	}
	switch l := c.lookAtOne(ctx, s); {
	case l == nil:
		return nil, nil
	case len(l.Messages) > 0:
		return &l.Messages[0], nil
	default:
		return nil, cmp.Or[error](l.Err, refusal{http.StatusNotFound, "This message is not parked here. It may have been replayed or deleted."})
	}
}

func properties(m deadletter.Message) []field {
	all := []field{
		{Name: "Handler", Value: m.Handler}, {Name: "Topic", Value: m.Topic},
		{Name: "Exchange", Value: cmp.Or(m.Exchange, "(default)")}, {Name: "Routing key", Value: m.RoutingKey},
		{Name: "Content type", Value: m.ContentType}, {Name: "Content encoding", Value: m.ContentEncoding},
		{Name: "Type", Value: m.Type}, {Name: "Message ID", Value: m.MessageId}, {Name: "Correlation ID", Value: m.CorrelationId},
		{Name: "Reply to", Value: m.ReplyTo}, {Name: "App", Value: m.AppId}, {Name: "User", Value: m.UserId},
		{Name: "Expiration", Value: m.Expiration}, {Name: "ID for the CLI", Value: m.ID},
	}
	if m.Priority > 0 {
		all = append(all, field{Name: "Priority", Value: strconv.Itoa(int(m.Priority))})
	}
	if !m.Timestamp.IsZero() {
		all = append(all, field{Name: "Timestamp", Value: stamp(m.Timestamp)})
	}
	return slices.DeleteFunc(all, func(f field) bool { return f.Value == "" })
}

func headers(m deadletter.Message) (fields []field) {
	for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
		f := field{Name: name, Value: wire.Text(m.Headers[name])}
		if _, isText := m.Headers[name].(string); !isText {
			f.Type = fmt.Sprintf("%T", m.Headers[name])
		}
		fields = append(fields, f)
	}
	return fields
}
