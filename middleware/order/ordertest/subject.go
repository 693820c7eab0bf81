package ordertest

import (
	"crypto/rand"
	"maps"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/order"
)

type records = map[string][]byte

// subject is one queue in the store under test. Any error fails the test.
type subject struct {
	t     *testing.T
	store order.Store
	queue string
}

type leased struct {
	previous string
	held     bool
}

func newSubject(t *testing.T, store order.Store) subject {
	return subject{t, store, "ordertest-" + rand.Text()}
}

// on returns the subject for another queue.
func (s subject) on(suffix string) subject {
	s.queue += suffix
	return s
}

func (s subject) owner() string {
	s.t.Helper()
	owner, err := s.store.Owner(s.t.Context(), s.queue)
	require.NoError(s.t, err)
	return owner
}

func (s subject) lease(owner string, ttl time.Duration) leased {
	s.t.Helper()
	previous, held, err := s.store.Lease(s.t.Context(), s.queue, owner, ttl)
	require.NoError(s.t, err)
	return leased{previous, held}
}

// load never returns nil, which a store may.
func (s subject) load() records {
	s.t.Helper()
	loaded, err := s.store.Load(s.t.Context(), s.queue)
	require.NoError(s.t, err)
	all := records{}
	maps.Copy(all, loaded)
	return all
}

func (s subject) save(owner string, changes records) bool {
	s.t.Helper()
	saved, err := s.store.Save(s.t.Context(), s.queue, owner, changes)
	require.NoError(s.t, err)
	return saved
}
