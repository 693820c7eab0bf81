package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
)

// refusal is an error that is the request's fault, or that has a status of its own.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

// view answers a request about a selection.
type view func(*Console, http.ResponseWriter, *http.Request, selection) error

var (
	// globalViews need no queue.
	globalViews = map[string]view{"": (*Console).showOverview, "operations": (*Console).showOperations}
	readViews   = map[string]view{
		"": (*Console).showQueue, "flow": (*Console).showFlow, "again": (*Console).readAgain, "operation": (*Console).showOperation,
		"message": (*Console).showMessage, "body": (*Console).sendBody, "export": (*Console).sendExport,
		replay.Name: (*Console).confirm, purge.Name: (*Console).confirm, wake.Name: (*Console).confirm, park.Name: (*Console).confirm,
		edit.Name: (*Console).showEdit, pause.Name: (*Console).confirmPause, resume.Name: (*Console).confirmPause,
		"keys": (*Console).showKeys, replayKey.Name: (*Console).confirmKey, skipKey.Name: (*Console).confirmKey,
	}
	writeViews = map[string]view{
		replay.Name: (*Console).startOperation, purge.Name: (*Console).startOperation, wake.Name: (*Console).startOperation, park.Name: (*Console).startOperation,
		edit.Name: (*Console).startEdit, pause.Name: (*Console).startPause, resume.Name: (*Console).startPause, "stop": (*Console).stopOperation,
		replayKey.Name: (*Console).startOnKey, skipKey.Name: (*Console).startOnKey,
	}
)

func (c *Console) route(w http.ResponseWriter, r *http.Request) {
	s := parseSelection(r.URL.Query())
	if err := c.dispatch(w, r, s); err != nil {
		failure := refusal{http.StatusBadGateway, err.Error()}
		errors.As(err, &failure)
		c.render(w, failure.status, page{template: "error", Selection: s, Content: failure.text})
	}
}

func (c *Console) dispatch(w http.ResponseWriter, r *http.Request, s selection) error {
	query := r.URL.Query()
	name, views := query.Get("view"), readViews
	switch {
	case r.Method == http.MethodPost:
		views = writeViews
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD, POST")
		return refusal{http.StatusMethodNotAllowed, "The console takes only GET and POST."}
	case query.Has("asset"):
		return sendAsset(w, query.Get("asset"))
	case s.Queue == "" && globalViews[name] != nil:
		return globalViews[name](c, w, r, selection{})
	}
	switch {
	case c.config.ReadOnly && writeViews[name] != nil:
		return refusal{http.StatusForbidden, "This console is read-only."}
	case views[name] == nil, actionOf(r) != nil && !c.allows(actionOf(r), s), s.Waiting && !c.isWorkQueue(s.Queue):
		return refusal{http.StatusNotFound, "There is no such page."}
	case !c.serves(r.Context(), s.Queue):
		return refusal{http.StatusNotFound, fmt.Sprintf("This console has no queue named %q.", s.Queue)}
	}
	return views[name](c, w, r, s)
}

// serves reports whether a queue is one of the console's. While the queues cannot be listed,
// any may be, and its page says what is wrong.
func (c *Console) serves(ctx context.Context, queue string) bool {
	if len(c.config.Queues) > 0 || queue == "" || c.isForeign(queue) {
		return slices.Contains(c.config.Queues, queue) || c.isForeign(queue)
	}
	if _, known := c.lastCounts().queue(queue); known || queue == c.client.CatchAll() || len(c.operationsOn(queue)) > 0 {
		return true
	}
	now := c.counts(ctx)
	_, known := now.queue(queue)
	return known || now.Err != nil
}

// redirect leaves the link relative. http.Redirect would resolve it against a stripped path.
func redirect(w http.ResponseWriter, link string) error {
	w.Header().Set("Location", link)
	w.WriteHeader(http.StatusSeeOther)
	return nil
}
