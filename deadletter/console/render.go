package console

import (
	"bytes"
	"embed"
	"fmt"
	"html/template"
	"mime"
	"net/http"
	"path"
	"strings"
	"time"

	"golang.org/x/text/language"
	textmessage "golang.org/x/text/message"

	"github.com/millpond-go/millpond/internal/span"
)

//go:embed assets templates
var files embed.FS

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	"number": number, "count": count, "plural": plural, "size": size, "ago": ago, "stamp": stamp, "clip": clip, "delay": span.Format,
}).ParseFS(files, "templates/*.html"))

func (c *Console) show(w http.ResponseWriter, name string, s selection, page any) error {
	c.render(w, http.StatusOK, name, s, page)
	return nil
}

func (c *Console) render(w http.ResponseWriter, status int, name string, s selection, page any) {
	var html bytes.Buffer
	err := templates.ExecuteTemplate(&html, name, struct {
		Selection selection
		ReadOnly  bool
		Page      any
	}{s, c.config.ReadOnly, page})
	if err != nil {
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

func number(n int) string { return textmessage.NewPrinter(language.English).Sprint(n) }

func count(n int, unknown bool) string {
	if unknown {
		return "?"
	}
	return number(n)
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

func size(bytes int) string {
	switch {
	case bytes < 1<<10:
		return fmt.Sprintf("%d B", bytes)
	case bytes < 1<<20:
		return fmt.Sprintf("%.1f KiB", float64(bytes)/(1<<10))
	}
	return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
}

func ago(t time.Time) string {
	switch age := time.Since(t); {
	case t.IsZero():
		return "unknown"
	case age < 5*time.Second:
		return "just now"
	case age < time.Minute:
		return fmt.Sprintf("%ds ago", age/time.Second)
	case age < time.Hour:
		return fmt.Sprintf("%dm ago", age/time.Minute)
	case age < 2*span.Day:
		return fmt.Sprintf("%dh ago", age/time.Hour)
	default:
		return fmt.Sprintf("%dd ago", age/span.Day)
	}
}

func stamp(t time.Time) string {
	if t.IsZero() {
		return "at an unknown time"
	}
	return t.UTC().Format("2006-01-02 15:04:05 UTC")
}

// clip keeps a row small whatever a message holds.
func clip(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return fmt.Sprintf("%.300s", line)
}
