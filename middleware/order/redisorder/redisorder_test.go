package redisorder_test

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/ordertest"
	"github.com/millpond-go/millpond/middleware/order/redisorder"
)

func connect(t testing.TB, url string) *redis.Client {
	options, err := redis.ParseURL(url)
	require.NoError(t, err)
	client := redis.NewClient(options)
	t.Cleanup(func() { client.Close() })
	return client
}

func conform(t *testing.T, client redis.UniversalClient) {
	t.Cleanup(func() { client.Close() })
	ordertest.Run(t, func(*testing.T) order.Store { return redisorder.New(client) })
}

func TestOneNode(t *testing.T) {
	t.Parallel()
	conform(t, connect(t, testenv.RedisURL(t)))
}

func TestCluster(t *testing.T) {
	t.Parallel()
	const slots, size = 16384, 2
	var nodes []*redis.Client
	for i := range size {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		bus := fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
		listener.Close()
		node := connect(t, testenv.StartRedis(t, "--cluster-enabled", "yes", "--cluster-port", bus).URL())
		require.NoError(t, node.ClusterAddSlotsRange(t.Context(), i*slots/size, (i+1)*slots/size-1).Err())
		host, port, _ := net.SplitHostPort(node.Options().Addr)
		for _, other := range nodes {
			require.NoError(t, other.Do(t.Context(), "cluster", "meet", host, port, bus).Err())
		}
		nodes = append(nodes, node)
	}
	for _, node := range nodes {
		require.EventuallyWithT(t, func(c *assert.CollectT) {
			assert.Contains(c, node.ClusterInfo(t.Context()).Val(), "cluster_state:ok")
		}, time.Minute, 20*time.Millisecond)
	}
	conform(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{nodes[0].Options().Addr}}))
	for _, node := range nodes {
		require.Positive(t, node.DBSize(t.Context()).Val())
		require.NotContains(t, node.Info(t.Context(), "errorstats").Val(), "MOVED", "each call goes straight to its node")
	}
}

func TestRing(t *testing.T) {
	t.Parallel()
	a, b := connect(t, testenv.StartRedis(t).URL()), connect(t, testenv.StartRedis(t).URL())
	conform(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Options().Addr, "b": b.Options().Addr}}))
	require.Positive(t, min(a.DBSize(t.Context()).Val(), b.DBSize(t.Context()).Val()))
}

func TestSentinel(t *testing.T) {
	t.Parallel()
	host, port, _ := net.SplitHostPort(connect(t, testenv.StartRedis(t).URL()).Options().Addr)
	sentinel := connect(t, testenv.StartRedis(t, "--sentinel").URL())
	require.NoError(t, sentinel.Do(t.Context(), "sentinel", "monitor", "main", host, port, 1).Err())
	conform(t, redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "main", SentinelAddrs: []string{sentinel.Options().Addr}}))
}

func TestACallReturnsWhenItsContextEnds(t *testing.T) {
	t.Parallel()
	proxy := testenv.NewProxy(t, testenv.RedisURL(t))
	store := redisorder.New(connect(t, proxy.URL()+"?read_timeout=-1"))
	_, err := store.Owner(t.Context(), testenv.Name(t))
	require.NoError(t, err)
	proxy.Stall()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err = store.Owner(ctx, testenv.Name(t))
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

// before is a hook that runs ahead of each call.
type before func()

func (before) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (before) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }
func (b before) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if cmds[0].Name() == "eval" {
			b()
		}
		return next(ctx, cmds)
	}
}

func hooked(t *testing.T, hook before) *redisorder.Store {
	client := connect(t, testenv.RedisURL(t))
	client.AddHook(hook)
	return redisorder.New(client)
}

func TestASaveThatArrivesLateUndoesNothing(t *testing.T) {
	t.Parallel()
	ctx, queue, store := t.Context(), testenv.Name(t), redisorder.New(connect(t, testenv.RedisURL(t)))
	_, _, err := store.Lease(ctx, queue, "ann", time.Minute)
	require.NoError(t, err)
	late := hooked(t, func() {
		_, err := store.Save(ctx, queue, "ann", map[string][]byte{"a": {2}, "b": {2}})
		assert.NoError(t, err)
	})
	_, err = late.Save(ctx, queue, "ann", map[string][]byte{"a": {1}, "b": nil})
	require.ErrorContains(t, err, "overtaken")
	records, err := store.Load(ctx, queue)
	require.NoError(t, err)
	require.Equal(t, map[string][]byte{"a": {2}, "b": {2}}, records)
}

func TestALoadGoesInStepsAndFailsIfRedisLosesTheRest(t *testing.T) {
	t.Parallel()
	ctx, queue, client := t.Context(), testenv.Name(t), connect(t, testenv.RedisURL(t))
	records := map[string][]byte{}
	for i := range 3000 {
		records[fmt.Sprint(i)] = []byte{1}
	}
	_, err := redisorder.New(client).Save(ctx, queue, "ann", records)
	require.NoError(t, err)
	steps := 0
	_, err = hooked(t, func() {
		if steps++; steps == 2 {
			client.Del(ctx, "millpond:order:"+queue)
		}
	}).Load(ctx, queue)
	require.ErrorContains(t, err, "may have restarted")
}

func TestStoredFormat(t *testing.T) {
	t.Parallel()
	ctx, prefix, client := t.Context(), testenv.Name(t), connect(t, testenv.RedisURL(t))
	store := redisorder.New(client).WithPrefix(prefix)
	_, _, err := store.Lease(ctx, "orders", "ann", time.Hour)
	require.NoError(t, err)
	_, err = store.Save(ctx, "orders", "ann", map[string][]byte{"key:a": []byte("book")})
	require.NoError(t, err)

	hash := client.HGetAll(ctx, prefix+"orders").Val()
	require.Equal(t, map[string]string{"owner": "ann", "r:key:a": "book", "until": hash["until"], "call": hash["call"]}, hash)
	until, err := strconv.ParseInt(hash["until"], 10, 64)
	require.NoError(t, err)
	require.WithinDuration(t, client.Time(ctx).Val().Add(time.Hour), time.UnixMilli(until), time.Minute)
}
