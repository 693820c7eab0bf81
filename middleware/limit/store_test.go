package limit_test

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/limit/redislimit"
)

func TestAStoreGrantsTheBurstAndThenOneStartInEachInterval(t *testing.T) {
	options, err := redis.ParseURL(testenv.RedisURL(t))
	require.NoError(t, err)
	rdb, prefix := redis.NewClient(options), testenv.Name(t)
	defer rdb.Close()
	for name, store := range map[string]limit.Store{"local": limit.NewLocalStore(), "redis": redislimit.New(rdb).WithPrefix(prefix)} {
		t.Run(name, func(t *testing.T) {
			ask := func(key string, count int) limit.Request {
				return limit.Request{Key: key, Count: count, Burst: 3, Interval: time.Hour, Horizon: 150 * time.Minute}
			}
			grants, err := store.Reserve(t.Context(), []limit.Request{ask("a", 2), ask("b", 100), ask("a", 100), ask("a", 1)})
			require.NoError(t, err)
			for i := range grants {
				grants[i].First = grants[i].First.Round(time.Hour)
			}
			assert.Equal(t, []limit.Grant{{Count: 2, First: -2 * time.Hour}, {Count: 5, First: -2 * time.Hour}, {Count: 3}, {First: 3 * time.Hour}}, grants)
		})
	}
	assert.Equal(t, 5*time.Hour, rdb.PTTL(t.Context(), prefix+"a").Val().Round(time.Hour), "a key expires once it has saved its burst up again")
}

func TestARaisedRateDoesNotWaitForTheOldOne(t *testing.T) {
	options, err := redis.ParseURL(testenv.RedisURL(t))
	require.NoError(t, err)
	rdb := redis.NewClient(options)
	defer rdb.Close()
	store := redislimit.New(rdb).WithPrefix(testenv.Name(t))
	for _, rate := range []limit.Rate{limit.Per(1, time.Hour), limit.Per(50, time.Second)} {
		limited, err := limit.New(limit.Config{Rate: rate, Store: store})
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		_, err = limited(message.PassthroughHandler)(message.NewMessageWithContext(ctx, "id", nil))
		require.NoError(t, err, rate)
	}
}
