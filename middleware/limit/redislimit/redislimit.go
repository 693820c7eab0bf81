// Package redislimit shares a rate among instances through Redis 6.2 or later: one node, Sentinel,
// Cluster or a Ring. It goes by the server's clock. If Redis loses a key, its rate starts with a full burst.
package redislimit

import (
	"context"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond/internal/rediscall"
	"github.com/millpond-go/millpond/middleware/limit"
)

// A key holds when its starts will all have been saved up again, in microseconds, and expires then.
// Ready-made limiters grant only the starts that are due, which at high rates costs a round trip for each.
const script = `local wanted, burst, interval, horizon = tonumber(ARGV[1]), ARGV[2], ARGV[3] / 1000, ARGV[4] / 1000
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local ahead = math.max(0, (redis.call('GET', KEYS[1]) or 0) - now)
local first = ahead - (burst - 1) * interval
local count = math.max(0, math.min(wanted, math.floor((horizon - first) / interval) + 1))
if count > 0 then
	ahead = ahead + count * interval
	redis.call('SET', KEYS[1], string.format('%.2f', now + ahead), 'PX', string.format('%.0f', ahead / 1000 + 1))
end
return {count, math.ceil(first)}`

// Store is a [limit.Store] in Redis. It needs no closing.
type Store struct {
	client redis.UniversalClient
	prefix string
}

// New returns a store on client, whose keys start with "millpond:limit:".
func New(client redis.UniversalClient) *Store { return &Store{client, "millpond:limit:"} }

// WithPrefix returns a store on the same client whose keys start with prefix instead.
func (s *Store) WithPrefix(prefix string) *Store { return &Store{s.client, prefix} }

// Reserve implements [limit.Store].
func (s *Store) Reserve(ctx context.Context, requests []limit.Request) ([]limit.Grant, error) {
	cmds := make([]redis.Cmder, len(requests))
	for i, r := range requests {
		cmds[i] = redis.NewIntSliceCmd(ctx, "eval", script, 1, s.prefix+r.Key, r.Count, r.Burst, int64(r.Interval), int64(r.Horizon))
		cmds[i].SetFirstKeyPos(3) // a cluster routes by it
	}
	if err := rediscall.Send(ctx, s.client, cmds...); err != nil {
		return nil, fmt.Errorf("redis: %w", err)
	}
	grants := make([]limit.Grant, len(cmds))
	for i, cmd := range cmds {
		answer := cmd.(*redis.IntSliceCmd).Val()
		grants[i] = limit.Grant{Count: int(answer[0]), First: time.Duration(answer[1]) * time.Microsecond}
	}
	return grants, nil
}
