// Package rediscall sends commands to Redis for Millpond's stores.
package rediscall

import (
	"context"

	"github.com/redis/go-redis/v9"
)

// Send runs cmds in one round trip. It returns when ctx ends, which go-redis does not while it
// waits for a reply. After an error cmds may still be in use, and may yet run.
func Send(ctx context.Context, client redis.UniversalClient, cmds ...redis.Cmder) error {
	result := make(chan error, 1)
	go func() {
		_, err := client.Pipelined(ctx, func(pipe redis.Pipeliner) error { return pipe.BatchProcess(ctx, cmds...) })
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
