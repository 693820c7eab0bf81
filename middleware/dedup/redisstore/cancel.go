package redisstore

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
)

// A cancelled key's value is the time until which it is kept, in Unix microseconds.
var cancelScript = forEachKey(`if tonumber(redis.call('GET', key) or 0) < tonumber(value) then redis.call('SET', key, value, 'PX', ttl) end`)

// Cancel implements [dedup.CancelStore].
func (s *Store) Cancel(ctx context.Context, key string, until time.Time) error {
	_, err := s.scripts.run(ctx, cancelScript, s.prefix, []string{key}, strconv.FormatInt(until.UnixMicro(), 10), time.Until(until))
	return err
}

// Cancelled implements [dedup.CancelStore].
func (s *Store) Cancelled(ctx context.Context, keys []string) (map[string]time.Time, error) {
	cmds := make([]redis.Cmder, len(keys))
	for i, key := range keys {
		// As a script it goes to a primary, where a GET might go to a replica that lags.
		cmds[i] = redis.NewStringCmd(ctx, "eval", `return redis.call('GET', KEYS[1]) or '0'`, 1, s.prefix+key)
		cmds[i].SetFirstKeyPos(3)
	}
	if err := s.scripts.send(ctx, cmds); err != nil {
		return nil, fmt.Errorf("redis: %w", err)
	}
	cancelled := map[string]time.Time{}
	for i, cmd := range cmds {
		if until, _ := cmd.(*redis.StringCmd).Int64(); until > 0 {
			cancelled[keys[i]] = time.UnixMicro(until)
		}
	}
	return cancelled, nil
}
