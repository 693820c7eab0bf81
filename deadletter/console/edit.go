package console

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/display"
)

var errNotJSON = errors.New("the original is JSON and the new body is not")

// editForm is a correction as it is being typed.
type editForm struct {
	Listing listing
	// Original is nil until it has been found.
	Original *detail
	Earlier  *operation

	Body              string
	Headers           []editedHeader
	NewName, NewValue string
	Err               error
}

type editedHeader struct {
	display.Field
	// Editable is false for a value that a text box would change.
	Editable, Removed bool
}

func newEditForm(original *detail) editForm {
	form := editForm{Original: original}
	if form.BodyEditable() {
		form.Body = string(original.Body)
	}
	for _, field := range original.Fields {
		editable := field.Value == printable(field.Value) && !strings.ContainsAny(field.Value, "\r\n")
		form.Headers = append(form.Headers, editedHeader{Field: field, Editable: editable})
	}
	return form
}

// BodyEditable reports whether the body is plain text that fits on a page.
func (f editForm) BodyEditable() bool {
	return f.Original.Content.Format != "binary" && f.Original.Content.Compression == "" && len(f.Original.Body) <= display.MaxText
}

// NotJSON reports the one error that the visitor may overrule.
func (f editForm) NotJSON() bool { return errors.Is(f.Err, errNotJSON) }

// Destination is where the copy would go.
func (f editForm) Destination() string { return display.DestinationOf(f.Original.Message) }

func (c *Console) showEdit(w http.ResponseWriter, r *http.Request, s selection) error {
	if len(s.Messages) != 1 {
		return errNoMessageNamed
	}
	l := c.list(r, s, c.counts(r.Context()))
	if l.Snapshot == nil || l.Snapshot.only == nil {
		return c.show(w, page{template: "edit", Selection: s, refresh: refreshFor(l), Content: editForm{Listing: l}})
	}
	return c.showEditForm(w, s, newEditForm(l.Snapshot.only))
}

func (c *Console) showEditForm(w http.ResponseWriter, s selection, form editForm) error {
	form.Earlier = lastLike(c.operationsOn(s.Queue), edit, s)
	return c.show(w, page{template: "edit", Selection: s, Content: form})
}

func (c *Console) startEdit(w http.ResponseWriter, r *http.Request, s selection) error {
	if err := r.ParseForm(); err != nil {
		return refusal{http.StatusBadRequest, fmt.Sprintf("The form cannot be read: %v.", err)}
	}
	req := request{ID: requestID(edit, s, r.PostForm.Encode()), Action: edit, Selection: s, Count: 1}
	for _, o := range c.operationsOn(s.Queue) {
		if o.ID == req.ID { // before the search for the message, which it has removed
			return c.start(w, r, req)
		}
	}
	original, err := c.detailOf(r, s)
	if err != nil {
		return err
	}
	form := newEditForm(original)
	correction, err := form.read(r)
	if err == nil {
		ctx, cancel := context.WithTimeout(r.Context(), readingWait) // the edit is checked first, and the search need not end
		defer cancel()
		_, err = c.parked(s.Queue).ReplayEdited(ctx, original.Message, correction, deadletter.ReplayOptions{DryRun: true})
	}
	if form.Err = err; err != nil && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, deadletter.ErrNotFound) {
		return c.showEditForm(w, s, form)
	}
	req.filter, req.asOf = deadletter.Filter{IDs: []string{original.ID}, Limit: 1}, original.Parked
	req.correction = &messageEdit{original.Message, correction}
	return c.start(w, r, req)
}

// messageEdit is a correction and the message that it is to.
type messageEdit struct {
	original deadletter.Message
	deadletter.Edit
}

// read takes in what was typed, and returns only what differs from the original.
func (f *editForm) read(r *http.Request) (deadletter.Edit, error) {
	correction := deadletter.Edit{SetHeaders: amqp091.Table{}}
	var errs []error
	for i := range f.Headers {
		h := &f.Headers[i]
		typed, sent := r.PostForm[fmt.Sprint("header-", i)]
		if h.Removed = r.PostForm.Has(fmt.Sprint("remove-", i)); h.Removed {
			correction.RemoveHeaders = append(correction.RemoveHeaders, h.Name)
		} else if sent && h.Editable && typed[0] != h.Value {
			value, err := archive.ParseLike(f.Original.Headers[h.Name], typed[0])
			if h.Value, correction.SetHeaders[h.Name] = typed[0], value; err != nil {
				errs = append(errs, fmt.Errorf("header %q keeps its type: %w", h.Name, err))
			}
		}
	}
	if f.NewName, f.NewValue = strings.TrimSpace(r.PostFormValue("new-name")), r.PostFormValue("new-value"); f.NewName != "" {
		correction.SetHeaders[f.NewName] = f.NewValue
	} else if f.NewValue != "" {
		errs = append(errs, errors.New("the new header has no name"))
	}
	if f.BodyEditable() && r.PostForm.Has("body") {
		f.Body = r.PostFormValue("body")
		correction.Body = editedBody(string(f.Original.Body), f.Body)
	}
	if correction.Body != nil && json.Valid(f.Original.Body) && !r.PostForm.Has("not-json") {
		if err := json.Unmarshal(correction.Body, new(json.RawMessage)); err != nil {
			errs = append(errs, fmt.Errorf("%w: %w", errNotJSON, err))
		}
	}
	if correction.Body == nil && len(correction.SetHeaders)+len(correction.RemoveHeaders) == 0 {
		errs = append(errs, errors.New("nothing was changed"))
	}
	return correction, errors.Join(errs...)
}

// editedBody is nil if nothing changed. A browser ends every line with CRLF, whatever it was given.
func editedBody(original, typed string) []byte {
	toLF := strings.NewReplacer("\r\n", "\n", "\r", "\n")
	switch {
	case toLF.Replace(typed) == toLF.Replace(original):
		return nil
	case !strings.Contains(original, "\r\n"):
		typed = toLF.Replace(typed)
	}
	return append([]byte{}, typed...)
}
