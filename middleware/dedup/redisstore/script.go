package redisstore

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond/internal/rediscall"
	"github.com/millpond-go/millpond/internal/span"
)

// forEachKey returns a script that runs step on each key. A step sees key, value and ttl,
// and its answer is done unless it returns another.
func forEachKey(step string) string {
	return `local value, ttl, answers = ARGV[1], ARGV[2], {}
local function step(key)
` + step + `
end
for i, key in ipairs(KEYS) do answers[i] = step(key) or '` + done + `' end
return table.concat(answers)`
}

// scriptRunner runs a script on many keys in one round trip. Scripts are sent whole, so an
// empty script cache does not matter.
type scriptRunner struct {
	client redis.UniversalClient
	// sharded means that keys may live on different nodes, so each needs a command of its own.
	sharded atomic.Bool
}

func newScriptRunner(client redis.UniversalClient) *scriptRunner {
	r := &scriptRunner{client: client}
	_, oneNode := client.(*redis.Client)
	r.sharded.Store(!oneNode)
	return r
}

// run returns one letter for each key.
func (r *scriptRunner) run(ctx context.Context, script, prefix string, keys []string, value string, ttl time.Duration) (string, error) {
	if len(keys) == 0 {
		return "", nil
	}
	sharded, keysPerCommand := r.sharded.Load(), len(keys)
	if sharded {
		keysPerCommand = 1
	}
	var cmds []redis.Cmder
	for chunk := range slices.Chunk(keys, keysPerCommand) {
		args := append(make([]any, 0, len(chunk)+5), "eval", script, len(chunk))
		for _, key := range chunk {
			args = append(args, prefix+key)
		}
		cmd := redis.NewStringCmd(ctx, append(args, value, span.Ceil(ttl, time.Millisecond).Milliseconds())...)
		cmd.SetFirstKeyPos(3) // a cluster routes by it
		cmds = append(cmds, cmd)
	}

	err := r.send(ctx, cmds)
	if !sharded && redis.HasErrorPrefix(err, "CROSSSLOT") { // a cluster behind one address
		r.sharded.Store(true)
		return r.run(ctx, script, prefix, keys, value, ttl)
	}
	if err != nil {
		return "", fmt.Errorf("redis: %w", err)
	}
	var answers strings.Builder
	for _, cmd := range cmds {
		answers.WriteString(cmd.(*redis.StringCmd).Val())
	}
	if answers.Len() != len(keys) {
		return "", fmt.Errorf("redis: %d answers for %d keys", answers.Len(), len(keys))
	}
	return answers.String(), nil
}

func (r *scriptRunner) send(ctx context.Context, cmds []redis.Cmder) error {
	return rediscall.Send(ctx, r.client, cmds...)
}
