package redisstore_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/deduptest"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
)

const patience, poll = time.Minute, 20 * time.Millisecond

func connect(t testing.TB, url string, adjust ...func(*redis.Options)) *redis.Client {
	options, err := redis.ParseURL(url)
	require.NoError(t, err)
	for _, adjust := range adjust {
		adjust(options)
	}
	client := redis.NewClient(options)
	t.Cleanup(func() { client.Close() })
	return client
}

func conform(t *testing.T, client redis.UniversalClient) {
	deduptest.Run(t, func(*testing.T) dedup.Store { return dedup.BatchStore(redisstore.New(client)) })
}

func claim(t *testing.T, store dedup.Store, key, owner string) dedup.State {
	t.Helper()
	state, err := store.Claim(t.Context(), key, owner, time.Minute)
	require.NoError(t, err)
	return state
}

func TestOneNode(t *testing.T) {
	t.Parallel()
	conform(t, connect(t, testenv.RedisURL(t)))
}

func TestCluster(t *testing.T) {
	t.Parallel()
	const slots, size = 16384, 3
	var nodes []*redis.Client
	for i := range size {
		bus := freePort(t)
		node := connect(t, testenv.StartRedis(t, "--cluster-enabled", "yes", "--cluster-port", bus).URL())
		require.NoError(t, node.ClusterAddSlotsRange(t.Context(), i*slots/size, (i+1)*slots/size-1).Err())
		host, port, _ := net.SplitHostPort(node.Options().Addr)
		for _, other := range nodes {
			require.NoError(t, other.Do(t.Context(), "cluster", "meet", host, port, bus).Err())
		}
		nodes = append(nodes, node)
	}
	for _, node := range nodes {
		awaitCluster(t, node)
	}
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{nodes[0].Options().Addr}})
	t.Cleanup(func() { client.Close() })
	conform(t, client)
	for _, node := range nodes {
		require.Positive(t, node.DBSize(t.Context()).Val())
		require.NotContains(t, node.Info(t.Context(), "errorstats").Val(), "MOVED", "each call goes straight to its node")
	}
}

func TestAClusterBehindOneAddress(t *testing.T) {
	t.Parallel()
	node := connect(t, testenv.StartRedis(t, "--cluster-enabled", "yes", "--cluster-port", freePort(t)).URL())
	require.NoError(t, node.ClusterAddSlotsRange(t.Context(), 0, 16383).Err())
	awaitCluster(t, node)
	conform(t, node)
}

func awaitCluster(t *testing.T, node *redis.Client) {
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		assert.Contains(c, node.ClusterInfo(t.Context()).Val(), "cluster_state:ok")
	}, patience, poll)
}

func TestRing(t *testing.T) {
	t.Parallel()
	a, b := connect(t, testenv.StartRedis(t).URL()), connect(t, testenv.StartRedis(t).URL())
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Options().Addr, "b": b.Options().Addr}})
	t.Cleanup(func() { ring.Close() })
	conform(t, ring)
	require.Positive(t, min(a.DBSize(t.Context()).Val(), b.DBSize(t.Context()).Val()))
}

func freePort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

func TestSentinel(t *testing.T) {
	t.Parallel()
	host, port, _ := net.SplitHostPort(connect(t, testenv.StartRedis(t).URL()).Options().Addr)
	sentinel := connect(t, testenv.StartRedis(t, "--sentinel").URL())
	require.NoError(t, sentinel.Do(t.Context(), "sentinel", "monitor", "main", host, port, 1).Err())
	client := redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "main", SentinelAddrs: []string{sentinel.Options().Addr}})
	t.Cleanup(func() { client.Close() })
	conform(t, client)
}

func TestARestartThatEmptiesTheScriptCacheIsSurvived(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	store := redisstore.New(connect(t, server.URL()))
	claim(t, store, "k", "ann")
	require.Equal(t, dedup.InFlight, claim(t, store, "k", "bob"))
	server.Kill()
	server.Start()
	require.Equal(t, dedup.InFlight, claim(t, store, "k", "bob"))
	require.NoError(t, store.Release(t.Context(), "k", "ann"))
	require.Equal(t, dedup.Claimed, claim(t, store, "k", "bob"))
}

func TestTheStoredFormat(t *testing.T) {
	client, key := connect(t, testenv.RedisURL(t)), testenv.Name(t)
	store := redisstore.New(client)
	claim(t, store, key, "ann")
	require.Equal(t, "ann", client.Get(t.Context(), "millpond:dedup:"+key).Val())
	require.NoError(t, store.WithPrefix("shop:").Commit(t.Context(), key, time.Minute))
	require.Equal(t, "1", client.Get(t.Context(), "shop:"+key).Val())
}

func TestACallEndsWithItsContextWhileTheServerStalls(t *testing.T) {
	proxy, key := testenv.NewProxy(t, testenv.RedisURL(t)), testenv.Name(t)
	store := redisstore.New(connect(t, proxy.URL(), func(o *redis.Options) { o.ReadTimeout = -1 }))
	claim(t, store, key, "ann")
	proxy.Stall()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := store.Claim(ctx, key, "bob", time.Minute)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	proxy.Restore()
	require.Equal(t, dedup.InFlight, claim(t, store, key, "bob"))
}

// lossyConn breaks on the next reply when told to, and counts its writes.
type lossyConn struct {
	net.Conn
	lose   *atomic.Bool
	writes *atomic.Int64
	broken bool
}

func (c *lossyConn) Read(p []byte) (int, error) {
	if c.broken {
		return 0, io.EOF
	}
	n, err := c.Conn.Read(p)
	if c.broken = n > 0 && c.lose.CompareAndSwap(true, false); c.broken {
		return 0, io.EOF
	}
	return n, err
}

func (c *lossyConn) Write(p []byte) (int, error) {
	c.writes.Add(1)
	return c.Conn.Write(p)
}

func lossyStore(t *testing.T) (dedup.BatchStore, lossyConn) {
	control := lossyConn{lose: new(atomic.Bool), writes: new(atomic.Int64)}
	store := redisstore.New(connect(t, testenv.RedisURL(t), func(o *redis.Options) {
		o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, addr)
			return &lossyConn{Conn: conn, lose: control.lose, writes: control.writes}, err
		}
	})).WithPrefix(testenv.Name(t))
	claim(t, store, "warm-up", "ann")
	return store, control
}

func TestAClaimWhoseReplyWasLostIsStillItsOwners(t *testing.T) {
	store, conn := lossyStore(t)
	conn.lose.Store(true)
	require.Equal(t, dedup.Claimed, claim(t, store, "k", "ann"))
	require.False(t, conn.lose.Load())
}

func TestEachCallIsOneRoundTripWhateverItsKeysHold(t *testing.T) {
	store, conn := lossyStore(t)
	ctx, keys := t.Context(), []string{"new", "mine", "theirs", "done"}
	claim(t, store, "mine", "ann")
	claim(t, store, "theirs", "bob")
	require.NoError(t, store.Commit(ctx, "done", time.Minute))

	conn.writes.Store(0)
	states, err := store.ClaimAll(ctx, keys, "ann", time.Minute)
	require.NoError(t, err)
	require.Equal(t, []dedup.State{dedup.Claimed, dedup.Claimed, dedup.InFlight, dedup.Committed}, states)
	_, err = store.Renew(ctx, keys[0], "ann", time.Minute)
	require.NoError(t, err)
	require.NoError(t, store.ReleaseAll(ctx, keys, "ann"))
	require.NoError(t, store.CommitAll(ctx, keys, time.Minute))
	require.EqualValues(t, 4, conn.writes.Load())
}

func TestAServersErrorIsReturned(t *testing.T) {
	client, prefix := connect(t, testenv.RedisURL(t)), testenv.Name(t)
	require.NoError(t, client.LPush(t.Context(), prefix+"list", "x").Err())
	defer client.Del(t.Context(), prefix+"list")
	_, err := redisstore.New(client).WithPrefix(prefix).ClaimAll(t.Context(), []string{"k", "list"}, "ann", time.Minute)
	require.ErrorContains(t, err, "WRONGTYPE")
}

func BenchmarkStore(b *testing.B) {
	deduptest.Benchmark(b, redisstore.New(connect(b, testenv.RedisURL(b))))
}
