package brokerpolicy

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/topology"
)

const (
	checkTimeout = 10 * time.Second
	// While a policy stays harmful, the log says so again this often.
	remindAfter = time.Hour
)

// Monitor checks the policies of a service's queues as it starts, and then on request.
// Set its fields before the first use.
type Monitor struct {
	API    *management.Client
	Scheme topology.Scheme
	Logger *slog.Logger

	mu          sync.Mutex
	planned     map[string][]topology.Queue // by work queue
	latest      *Survey                     // only its policies
	unreachable bool
	harm        string // as last logged
	loggedAt    time.Time
}

// Start refuses a policy that harms the shared queues, and a URL or login that the API refuses.
// An API that is down keeps no service from starting.
func (m *Monitor) Start(ctx context.Context) error {
	m.planned = map[string][]topology.Queue{}
	harm, err := m.read(ctx, Scope{})
	switch {
	case harm != nil:
		return harm
	case errors.Is(err, management.ErrUnauthorized), errors.Is(err, management.ErrNotFound):
		return err
	}
	m.noteReach(err)
	return nil
}

// Admit refuses a work queue whose queues a policy harms. Once it is admitted it is never
// refused, since stopping a running service would save no message.
func (m *Monitor) Admit(ctx context.Context, workQueue string, queues []topology.Queue) error {
	m.mu.Lock()
	_, admitted := m.planned[workQueue]
	unreachable := m.unreachable
	m.mu.Unlock()
	if !admitted && !unreachable {
		harm, err := m.read(ctx, Scope{WorkQueues: []string{workQueue}, Planned: queues})
		if harm != nil {
			return harm
		}
		m.noteReach(err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.planned[workQueue] = topology.Join(topology.Plan{Queues: m.planned[workQueue]}, topology.Plan{Queues: queues}).Queues
	return nil
}

// Forget stops checking the queues of these work queues.
func (m *Monitor) Forget(workQueues ...string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, name := range workQueues {
		delete(m.planned, name)
	}
}

// Latest returns the policies as they were last read, or nil while the API does not answer.
func (m *Monitor) Latest() *Survey {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.unreachable {
		return nil
	}
	return m.latest
}

// Check logs any change in what harms the admitted queues, and reports whether they are known to be safe.
func (m *Monitor) Check(ctx context.Context) (safe bool) {
	m.mu.Lock()
	scope := Scope{WorkQueues: slices.Collect(maps.Keys(m.planned)), Planned: slices.Concat(slices.Collect(maps.Values(m.planned))...)}
	m.mu.Unlock()
	harm, err := m.read(ctx, scope)
	if m.noteReach(err); err != nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case harm == nil && m.harm != "":
		m.harm = ""
		m.Logger.Info("no broker policy harms Millpond's queues any more")
	case harm != nil && (harm.Error() != m.harm || time.Since(m.loggedAt) > remindAfter):
		m.harm, m.loggedAt = harm.Error(), time.Now()
		m.Logger.Error("a broker policy can lose messages", "error", harm)
	}
	return harm == nil
}

func (m *Monitor) read(ctx context.Context, scope Scope) (*topology.PolicyError, error) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	scope.Scheme = m.Scheme
	survey, err := Read(ctx, m.API, scope)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	m.latest = &Survey{ordinary: survey.ordinary, operator: survey.operator}
	m.mu.Unlock()
	return survey.Harm(), nil
}

// noteReach logs the start of an outage of the API.
func (m *Monitor) noteReach(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil && !m.unreachable && !errors.Is(err, context.Canceled) {
		m.Logger.Warn("broker policies are unchecked until the management API answers", "error", err)
	}
	m.unreachable = err != nil
}
