package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/watch"
)

// Config sets up a [Console].
type Config struct {
	// Queues are the only work queues that the console shows or touches. Empty means all
	// that the client can find, which takes the management API or a store.
	Queues []string
	// Foreign are queues that hold others' dead letters, such as the target of a dead-letter
	// exchange or another framework's error queue. See [deadletter.Client.Foreign].
	Foreign []string
	// ReadOnly turns off all that changes a queue or a message.
	ReadOnly bool
	// Hosts are the host names that the console answers to, besides localhost and IP
	// addresses. It refuses any other, as a guard against DNS rebinding.
	Hosts []string
	// User names who sent a request, for the list of operations and the log. Nil means
	// the user name of HTTP basic authentication, if there is one.
	User func(*http.Request) string
	// Logger gets a line when an operation, such as a replay, starts and ends. Nil means slog.Default().
	Logger *slog.Logger
}

// Console is the web console's http.Handler. It has no authentication of its own. Its
// links differ only in their query, so it works at any path, with or without http.StripPrefix.
type Console struct {
	client  *deadletter.Client
	config  Config
	handler http.Handler
	// The foreign queues are counted apart, as if they were work queues.
	watcher, foreignWatcher *watch.Watcher

	// Readings and operations outlive the request that starts them.
	workCtx  context.Context
	stopWork context.CancelFunc
	workers  sync.WaitGroup

	mu         sync.Mutex
	counted    counts
	readings   map[string]*reading // by selection.readingKey
	operations []*operation        // the newest first
}

// New returns a console over client, or what is wrong with config.
func New(client *deadletter.Client, config Config) (*Console, error) {
	if client == nil {
		return nil, errors.New("console: the client is nil; get one from deadletter.Open")
	}
	if err := checkHosts(config.Hosts); err != nil {
		return nil, fmt.Errorf("console: %w", err)
	}
	for i, queue := range config.Queues {
		if err := queuespec.CheckName(queue); err != nil {
			return nil, fmt.Errorf("console: entry %d of Queues is %w", i+1, err)
		}
	}
	for i, queue := range config.Foreign {
		if err := queuespec.CheckName(queue); err != nil {
			return nil, fmt.Errorf("console: entry %d of Foreign is %w", i+1, err)
		}
		if slices.Contains(config.Queues, queue) {
			return nil, fmt.Errorf("console: %q is in both Queues and Foreign; it is either a work queue or one of dead letters", queue)
		}
	}
	config.Foreign = slices.Compact(slices.Sorted(slices.Values(config.Foreign)))
	config.Queues = slices.Compact(slices.Sorted(slices.Values(config.Queues)))
	config.Logger = cmp.Or(config.Logger, slog.Default())
	if config.User == nil {
		config.User = basicAuthUser
	}
	c := &Console{
		client: client, config: config, readings: map[string]*reading{},
		watcher:        &watch.Watcher{Client: client, Queues: config.Queues, MaxAge: time.Second},
		foreignWatcher: &watch.Watcher{Client: client, Queues: config.Foreign, MaxAge: time.Second},
	}
	c.workCtx, c.stopWork = context.WithCancel(context.Background())
	c.handler = guard(http.HandlerFunc(c.route), config.Hosts)
	return c, nil
}

func basicAuthUser(r *http.Request) string {
	user, _, _ := r.BasicAuth()
	return user
}

// ServeHTTP implements http.Handler.
func (c *Console) ServeHTTP(w http.ResponseWriter, r *http.Request) { c.handler.ServeHTTP(w, r) }

// Close stops the running operations and waits for them. What they had not reached stays where it is.
// The client stays open.
func (c *Console) Close() error {
	c.mu.Lock()
	c.stopWork()
	c.mu.Unlock()
	c.workers.Wait()
	return nil
}

// spawn needs c.mu, so that no work starts once Close is waiting.
func (c *Console) spawn(work func()) error {
	if c.workCtx.Err() != nil {
		return refusal{http.StatusServiceUnavailable, "The console is shutting down."}
	}
	c.workers.Go(work)
	return nil
}
