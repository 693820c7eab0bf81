// Package redisstore keeps dedup keys in Redis 6.2 or later: one node, Sentinel, Cluster or a Ring.
//
// Each call is one round trip, however many keys it has. A key that Redis evicts, or loses
// in a failover, lets a duplicate through; it never loses a message.
package redisstore

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond/middleware/dedup"
)

// These are a stored format. A claimed key's value is its owner.
const (
	defaultPrefix = "millpond:dedup:"
	committed     = "1" // Redis keeps a small integer with no allocation
)

// A script answers with one of these letters for each key.
const (
	done         = "y"
	notOwners    = "n"
	wasCommitted = "c"
)

var (
	// The holder may be this owner, if go-redis lost the reply and sent the script again.
	claimScript = forEachKey(`if redis.call('SET', key, value, 'PX', ttl, 'NX') then return '` + done + `' end
local holder = redis.call('GET', key)
if holder == '` + committed + `' then return '` + wasCommitted + `' end
if holder ~= value then return '` + notOwners + `' end
redis.call('PEXPIRE', key, ttl)`)

	// An expiry of zero deletes the key.
	expireScript = forEachKey(`if redis.call('GET', key) ~= value then return '` + notOwners + `' end
redis.call('PEXPIRE', key, ttl)`)

	setScript = forEachKey(`redis.call('SET', key, value, 'PX', ttl)`)
)

// Store is a [dedup.BatchStore] in Redis. It needs no closing.
type Store struct {
	prefix  string
	scripts *scriptRunner
}

// New returns a store on client, whose keys start with "millpond:dedup:".
func New(client redis.UniversalClient) *Store {
	return &Store{prefix: defaultPrefix, scripts: newScriptRunner(client)}
}

// WithPrefix returns a store on the same client whose keys start with prefix instead.
// Use it where queues of one name, on different brokers, share a Redis.
func (s *Store) WithPrefix(prefix string) *Store {
	return &Store{prefix: prefix, scripts: s.scripts}
}

// ClaimAll implements [dedup.BatchStore].
func (s *Store) ClaimAll(ctx context.Context, keys []string, owner string, lease time.Duration) ([]dedup.State, error) {
	answers, err := s.scripts.run(ctx, claimScript, s.prefix, keys, owner, lease)
	if err != nil {
		return nil, err
	}
	states := make([]dedup.State, len(keys))
	for i := range states {
		switch answers[i : i+1] {
		case done:
			states[i] = dedup.Claimed
		case wasCommitted:
			states[i] = dedup.Committed
		default:
			states[i] = dedup.InFlight
		}
	}
	return states, nil
}

// CommitAll implements [dedup.BatchStore].
func (s *Store) CommitAll(ctx context.Context, keys []string, window time.Duration) error {
	_, err := s.scripts.run(ctx, setScript, s.prefix, keys, committed, window)
	return err
}

// ReleaseAll implements [dedup.BatchStore].
func (s *Store) ReleaseAll(ctx context.Context, keys []string, owner string) error {
	_, err := s.scripts.run(ctx, expireScript, s.prefix, keys, owner, 0)
	return err
}

// Claim implements [dedup.Store].
func (s *Store) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedup.State, error) {
	states, err := s.ClaimAll(ctx, []string{key}, owner, lease)
	if err != nil {
		return "", err
	}
	return states[0], nil
}

// Renew implements [dedup.Store].
func (s *Store) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	answer, err := s.scripts.run(ctx, expireScript, s.prefix, []string{key}, owner, lease)
	return answer == done, err
}

// Commit implements [dedup.Store].
func (s *Store) Commit(ctx context.Context, key string, window time.Duration) error {
	return s.CommitAll(ctx, []string{key}, window)
}

// Release implements [dedup.Store].
func (s *Store) Release(ctx context.Context, key, owner string) error {
	return s.ReleaseAll(ctx, []string{key}, owner)
}
