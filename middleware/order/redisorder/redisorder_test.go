package redisorder_test

import (
	"context"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/testenv"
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
