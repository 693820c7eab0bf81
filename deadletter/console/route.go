package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/millpond-go/millpond/deadletter"
)

const statusTimeout = 5 * time.Second

// refusal is an error that is the request's fault, or that has a status of its own.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

// view answers a request about one queue.
type view func(*Console, http.ResponseWriter, *http.Request, selection) error

var (
	reads = map[string]view{
		"": (*Console).showQueue, "flow": (*Console).showFlow, "again": (*Console).readAgain,
		"message": (*Console).showMessage, "body": (*Console).sendBody, "job": (*Console).showJob,
		string(replay): (*Console).confirm, string(purge): (*Console).confirm,
	}
	writes = map[string]view{string(replay): (*Console).startJob, string(purge): (*Console).startJob, "stop": (*Console).stopJob}
)

func (c *Console) route(w http.ResponseWriter, r *http.Request) {
	if err := c.dispatch(w, r); err != nil {
		failure := refusal{http.StatusBadGateway, err.Error()}
		errors.As(err, &failure)
		c.render(w, failure.status, "error", selection{}, failure.text)
	}
}

func (c *Console) dispatch(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	name, views := query.Get("view"), reads
	switch {
	case r.Method == http.MethodPost:
		views = writes
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD, POST")
		return refusal{http.StatusMethodNotAllowed, "The console takes only GET and POST."}
	case query.Has("asset"):
		return sendAsset(w, query.Get("asset"))
	case name == "" && !query.Has("queue"):
		return c.showOverview(w, r)
	}
	switch {
	case c.config.ReadOnly && writes[name] != nil:
		return refusal{http.StatusForbidden, "This console is read-only."}
	case views[name] == nil:
		return refusal{http.StatusNotFound, "There is no such page."}
	}
	s, err := parseSelection(query)
	if err != nil {
		return err
	}
	if err := c.checkQueue(r.Context(), s.Queue); err != nil {
		return err
	}
	return views[name](c, w, r, s)
}

func (c *Console) checkQueue(ctx context.Context, name string) error {
	if slices.Contains(c.config.Queues, name) || c.jobOf(name) != nil {
		return nil
	}
	if len(c.config.Queues) == 0 {
		status, err := c.status(ctx)
		if _, found := find(status, name); err != nil || found || name == c.client.CatchAll() {
			return err
		}
	}
	return refusal{http.StatusNotFound, fmt.Sprintf("This console has no queue named %q.", name)}
}

func (c *Console) status(ctx context.Context) (deadletter.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	return c.watcher.Status(ctx)
}

func find(status deadletter.Status, name string) (deadletter.QueueStatus, bool) {
	for _, queue := range status.Queues {
		if queue.Name == name {
			return queue, true
		}
	}
	return deadletter.QueueStatus{}, false
}

// redirect leaves the link relative. http.Redirect would resolve it against a stripped path.
func redirect(w http.ResponseWriter, link string) error {
	w.Header().Set("Location", link)
	w.WriteHeader(http.StatusSeeOther)
	return nil
}
