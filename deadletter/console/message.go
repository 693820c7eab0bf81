package console

import (
	"cmp"
	"context"
	"net/http"

	"github.com/millpond-go/millpond/internal/display"
)

// detail is all that a page shows of one message.
type detail struct {
	listed
	Content            display.Body
	Properties, Fields []display.Field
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
		page.Detail = &detail{*m, display.FormatBody(m.Body), display.Properties(m.Message, stamp), display.Headers(m.Message)}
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
		return nil, cmp.Or[error](l.Err, refusal{http.StatusNotFound, "This message is not parked here. It may have been replayed or purged."})
	}
}
