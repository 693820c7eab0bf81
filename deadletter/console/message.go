package console

import (
	"cmp"
	"fmt"
	"mime"
	"net/http"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/millpond-go/millpond/internal/display"
	"github.com/millpond-go/millpond/internal/header"
)

var (
	errNoMessageNamed = refusal{http.StatusBadRequest, "The link must name one message."}

	unsafeInFileName = regexp.MustCompile(`[^\pL\pN_-]+`)
	fileExtensions   = map[string]string{"JSON": ".json", "text": ".txt", "gzip": ".gz", "deflate": ".deflate"}
)

// detail is all that a page shows of one message.
type detail struct {
	listedMessage
	Name               string
	Content            display.Body
	Properties, Fields []display.Field
}

func newDetail(listed listedMessage) *detail {
	m := listed.Message
	return &detail{listed, nameOf(m), display.BodyOf(m), display.Properties(m, stamp), display.Headers(m)}
}

// HistoryCut reports that it failed more often than its history shows.
func (d *detail) HistoryCut() bool {
	if len(d.History) < header.MaxHistory {
		return false
	}
	// FirstFailed is stored to the millisecond.
	return d.Retries >= len(d.History) || (!d.FirstFailed.IsZero() && d.History[0].At.Sub(d.FirstFailed) > time.Millisecond)
}

func (c *Console) showMessage(w http.ResponseWriter, r *http.Request, s selection) error {
	if len(s.Messages) != 1 {
		return errNoMessageNamed
	}
	content := struct {
		Listing listing
		Detail  *detail
	}{Listing: c.list(r, s, c.counts(r.Context()))}
	if snap := content.Listing.Snapshot; snap != nil {
		content.Detail = snap.only
	}
	return c.show(w, page{template: "message", Selection: s, refresh: refreshFor(content.Listing), Content: content})
}

func (c *Console) sendBody(w http.ResponseWriter, r *http.Request, s selection) error {
	d, err := c.detailOf(r, s)
	if err != nil {
		return err
	}
	extension := cmp.Or(fileExtensions[d.Content.Format], ".bin") + fileExtensions[d.Content.Compression]
	return download(w, d, extension, d.Body)
}

// sendExport sends the whole message, as one line of an export file.
func (c *Console) sendExport(w http.ResponseWriter, r *http.Request, s selection) error {
	d, err := c.detailOf(r, s)
	if err != nil {
		return err
	}
	line, err := d.MarshalJSON()
	if err != nil {
		return err
	}
	return download(w, d, ".jsonl", append(line, '\n'))
}

// download never lets a browser render the bytes, whatever type the message claims.
func download(w http.ResponseWriter, d *detail, extension string, content []byte) error {
	name := fmt.Sprintf("%.100s%s", unsafeInFileName.ReplaceAllString(d.Name, "_"), extension)
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": name}))
	_, _ = w.Write(content)
	return nil
}

// detailOf returns the message as its page last showed it, or else searches for it.
func (c *Console) detailOf(r *http.Request, s selection) (*detail, error) {
	if len(s.Messages) != 1 {
		return nil, errNoMessageNamed
	}
	c.mu.Lock()
	snap := c.lastSnapshot(s)
	c.mu.Unlock()
	if snap != nil && snap.only != nil {
		return snap.only, nil
	}
	snap, err := c.takeSnapshot(r.Context(), s, new(atomic.Int64))
	if err != nil || snap.only == nil {
		return nil, cmp.Or[error](err, refusal{http.StatusNotFound, "This message is no longer here."})
	}
	return snap.only, nil
}
