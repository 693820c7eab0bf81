// Package redisstore keeps dedup keys in Redis 6.2 or later: one node, Sentinel or Cluster.
//
// Calls that are made at the same time share one pipeline. A key that Redis evicts, or
// loses in a failover, lets a duplicate through; it never loses a message.
package redisstore

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond/internal/batch"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/middleware/dedup"
)

// These are a stored format. A claimed key's value is its owner.
const (
	defaultPrefix = "millpond:dedup:"
	committed     = "1" // Redis keeps a small integer with no allocation
)

// The usual claim and the commit are plain commands, which cost less than a script. These
// serve the rarer steps. They are sent whole, so an empty script cache does not matter.
const (
	claimScript = `local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return holder end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return ARGV[1]`

	// An expiry of zero deletes the key.
	expireScript = `if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])`
)

// Store is a [dedup.Store] in Redis. It needs no closing.
type Store struct {
	prefix   string
	pipeline *batch.Batcher[redis.Cmder]
}

// New returns a store on client, whose keys start with "millpond:dedup:".
func New(client redis.UniversalClient) *Store {
	// Not go-redis's AutoPipeline: it costs more CPU, and ignores a queued call's context.
	return &Store{prefix: defaultPrefix, pipeline: batch.New(func(ctx context.Context, cmds []redis.Cmder) error {
		pipe := client.Pipeline()
		if err := pipe.BatchProcess(ctx, cmds...); err != nil {
			return err
		}
		_, err := pipe.Exec(ctx)
		for _, cmd := range cmds {
			if cmd.Err() != nil {
				return nil // each caller reads its own result
			}
		}
		return err // one that no command carries, as from a hook
	})}
}

// WithPrefix returns a store on the same client whose keys start with prefix instead.
// Use it where queues of one name, on different brokers, share a Redis.
func (s *Store) WithPrefix(prefix string) *Store {
	return &Store{prefix: prefix, pipeline: s.pipeline}
}

// Claim implements [dedup.Store].
func (s *Store) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedup.State, error) {
	set := redis.NewBoolCmd(ctx, "set", s.prefix+key, owner, "px", milliseconds(lease), "nx")
	if err := s.do(ctx, set); err != nil {
		return "", err
	}
	if set.Val() {
		return dedup.Claimed, nil
	}
	// The holder may be this owner, if go-redis lost the reply and sent the command again.
	holder, err := s.eval(ctx, claimScript, key, owner, lease)
	switch {
	case err != nil:
		return "", err
	case holder == owner:
		return dedup.Claimed, nil
	case holder == committed:
		return dedup.Committed, nil
	}
	return dedup.InFlight, nil
}

// Renew implements [dedup.Store].
func (s *Store) Renew(ctx context.Context, key, owner string, lease time.Duration) (bool, error) {
	renewed, err := s.eval(ctx, expireScript, key, owner, lease)
	return renewed == int64(1), err
}

// Commit implements [dedup.Store].
func (s *Store) Commit(ctx context.Context, key string, window time.Duration) error {
	return s.do(ctx, redis.NewStatusCmd(ctx, "set", s.prefix+key, committed, "px", milliseconds(window)))
}

// Release implements [dedup.Store].
func (s *Store) Release(ctx context.Context, key, owner string) error {
	_, err := s.eval(ctx, expireScript, key, owner, 0)
	return err
}

func (s *Store) eval(ctx context.Context, script, key, owner string, ttl time.Duration) (any, error) {
	cmd := redis.NewCmd(ctx, "eval", script, 1, s.prefix+key, owner, milliseconds(ttl))
	cmd.SetFirstKeyPos(3) // a cluster routes by it
	if err := s.do(ctx, cmd); err != nil {
		return nil, err
	}
	return cmd.Val(), nil
}

func (s *Store) do(ctx context.Context, cmd redis.Cmder) error {
	err := s.pipeline.Do(ctx, cmd)
	if err == nil {
		err = cmd.Err()
	}
	if err != nil {
		return fmt.Errorf("redis: %w", err)
	}
	return nil
}

func milliseconds(d time.Duration) int64 { return span.Ceil(d, time.Millisecond).Milliseconds() }
