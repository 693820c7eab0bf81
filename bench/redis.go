package main

import (
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
)

// onceInRedis is hand-written dedup: SETNX before, and SET or DEL after.
func onceInRedis(rdb *redis.Client, key string, handle func() error) error {
	if !must(rdb.SetNX(background, key, "running", lease).Result()) {
		return nil
	}
	err := handle()
	if err != nil {
		check(rdb.Del(background, key).Err())
	} else {
		check(rdb.Set(background, key, "done", window).Err())
	}
	return err
}

func goRedis(pool int) handWritten {
	return func(at servers) (once, func()) {
		rdb := at.newRedis(pool)
		return func(key string, handle func() error) error { return onceInRedis(rdb, key, handle) }, func() { check(rdb.Close()) }
	}
}

// withRueidis makes the same calls on a client that pipelines concurrent ones by itself.
// One connection gives it the longest pipelines, and a flush delay longer ones still.
func withRueidis(flushDelay time.Duration) handWritten {
	return func(at servers) (once, func()) {
		options := must(rueidis.ParseURL(at.redis))
		options.DisableCache, options.PipelineMultiplex, options.MaxFlushDelay = true, -1, flushDelay
		client := must(rueidis.NewClient(options))
		do := func(command rueidis.Completed) error { return client.Do(background, command).Error() }
		return func(key string, handle func() error) error {
			err := do(client.B().Set().Key(key).Value("running").Nx().Px(lease).Build())
			if rueidis.IsRedisNil(err) {
				return nil
			}
			check(err)
			if err = handle(); err != nil {
				check(do(client.B().Del().Key(key).Build()))
			} else {
				check(do(client.B().Set().Key(key).Value("done").Px(window).Build()))
			}
			return err
		}, client.Close
	}
}
