package console

import (
	"bytes"
	"embed"
	"html/template"
	"mime"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/span"
)

const (
	idleRefresh, busyRefresh = 2 * time.Second, 500 * time.Millisecond
	// Every page tells of an operation that failed this recently.
	recentFailure = time.Hour
)

//go:embed assets templates
var files embed.FS

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	"number": number, "count": count, "plural": plural, "size": size, "ago": ago, "stamp": stamp, "exact": exact,
	"clip": clip, "printable": printable, "delay": span.Format, "lower": strings.ToLower,
	"add": func(a, b int) int { return a + b }, "subtract": func(a, b int) int { return a - b },
}).ParseFS(files, "templates/*.html"))

// page is what a template is given.
type page struct {
	template string
	// refresh is how often the browser fetches it again. Zero means never.
	refresh   time.Duration
	Selection selection
	Content   any

	// render sets the rest.
	ReadOnly, Foreign bool
	Running, Failed   int // operations
}

// RefreshMillis is for the page's script.
func (p page) RefreshMillis() int64 { return p.refresh.Milliseconds() }

// With is the same page for a template that shows other content.
func (p page) With(content any) page {
	p.Content = content
	return p
}

func refreshFor(l listing) time.Duration {
	if l.Running {
		return busyRefresh
	}
	return idleRefresh
}

func (c *Console) show(w http.ResponseWriter, p page) error {
	c.render(w, http.StatusOK, p)
	return nil
}

func (c *Console) render(w http.ResponseWriter, status int, p page) {
	p.ReadOnly, p.Foreign = c.config.ReadOnly, c.isForeign(p.Selection.Queue)
	for _, o := range c.operationsOn("") {
		if o.Running() {
			p.Running++
		} else if (o.Err != nil || o.Interrupted) && time.Since(o.Ended) < recentFailure {
			p.Failed++
		}
	}
	var html bytes.Buffer
	if err := templates.ExecuteTemplate(&html, p.template, p); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = html.WriteTo(w)
}

func sendAsset(w http.ResponseWriter, name string) error {
	content, err := files.ReadFile("assets/" + name)
	if err != nil {
		return refusal{http.StatusNotFound, "There is no such file."}
	}
	w.Header().Set("Content-Type", mime.TypeByExtension(path.Ext(name)))
	_, _ = w.Write(content)
	return nil
}
