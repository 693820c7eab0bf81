// Package ordertest checks that an [order.Store] keeps its contract.
package ordertest

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/order"
)

const (
	long      = time.Hour
	short     = 50 * time.Millisecond
	waitLimit = 30 * time.Second
)

// Run runs the conformance suite, with one call of newStore for each of its subtests. Queues'
// names are unique to the run, so the stores may share a server. They are not deleted afterwards.
func Run(t *testing.T, newStore func(t *testing.T) order.Store) {
	for _, test := range []struct {
		name string
		run  func(subject)
	}{
		{"a lease shuts out every other owner until it is ended", leaseIsExclusive},
		{"a lease lasts as long as last asked, and its owner is remembered", leaseExpires},
		{"one of many racing owners wins", raceHasOneWinner},
		{"only the last owner may save", saveIsFenced},
		{"no save lands after a take-over", takeOverStopsSaves},
		{"names and records come back as they were given", bytesAreKept},
		{"thousands of records are saved, loaded and deleted", manyRecords},
		{"a call whose context has ended fails", endedContextFails},
		{"random steps agree with a model", agreesWithModel},
	} {
		t.Run(test.name, func(t *testing.T) {
			test.run(newSubject(t, newStore(t)))
		})
	}
}

func leaseIsExclusive(s subject) {
	require.Empty(s.t, s.owner())
	require.Equal(s.t, leased{"", true}, s.lease("ann", long))
	require.Equal(s.t, leased{"ann", true}, s.lease("ann", long))
	require.Equal(s.t, leased{"ann", false}, s.lease("bob", long))
	require.Equal(s.t, leased{"ann", false}, s.lease("bob", 0))
	require.Equal(s.t, leased{"ann", false}, s.lease("bob", long), "only its owner can end a lease")
	require.Equal(s.t, leased{"ann", true}, s.lease("ann", 0))
	require.Equal(s.t, "ann", s.owner())
	require.Equal(s.t, leased{"ann", true}, s.lease("bob", 0))
	require.Equal(s.t, "bob", s.owner(), "a ttl of zero changes the owner too")
	require.Empty(s.t, s.load(), "a lease is no record")
}

func leaseExpires(s subject) {
	renewed, left := s.on("renewed"), s.on("left")
	renewed.lease("ann", short)
	renewed.lease("ann", long)
	left.lease("ann", short)
	s.lease("ann", long)
	began := time.Now()
	s.lease("ann", short)
	for !s.lease("bob", long).held {
		require.Less(s.t, time.Since(began), waitLimit, "the lease never ends")
		time.Sleep(time.Millisecond)
	}
	require.GreaterOrEqual(s.t, time.Since(began), short-time.Millisecond, "the lease ends early")
	require.False(s.t, renewed.lease("bob", long).held)
	require.Equal(s.t, "ann", left.owner())
	require.True(s.t, left.save("ann", records{"k": {1}}), "nobody has taken over")
	require.False(s.t, left.save("bob", records{"k": {2}}))
}

func raceHasOneWinner(s subject) {
	for round := range 10 {
		s, first := s.on(fmt.Sprint(round)), ""
		if round%2 == 1 {
			first = "ann"
			s.lease(first, 0)
		}
		results := make([]leased, 6)
		var racers sync.WaitGroup
		for i := range results {
			racers.Go(func() {
				previous, held, err := s.store.Lease(s.t.Context(), s.queue, fmt.Sprint(i), long)
				assert.NoError(s.t, err)
				results[i] = leased{previous, held}
			})
		}
		racers.Wait()
		winner := s.owner()
		require.NotEqual(s.t, first, winner)
		for i, got := range results {
			want := leased{winner, false}
			if fmt.Sprint(i) == winner {
				want = leased{first, true}
			}
			require.Equal(s.t, want, got)
		}
	}
}

func saveIsFenced(s subject) {
	require.True(s.t, s.save("cy", records{"a": {1}, "b": {1}}), "with no owner at all, it writes")
	require.Empty(s.t, s.owner(), "a save takes no lease")
	require.Len(s.t, s.load(), 2)
	require.Equal(s.t, leased{"", true}, s.lease("ann", 0))
	require.True(s.t, s.save("ann", records{"a": {2}}))
	s.lease("bob", long)
	require.False(s.t, s.save("ann", records{"a": {3}, "b": nil, "c": {3}}))
	require.False(s.t, s.save("ann", nil))
	require.True(s.t, s.save("bob", nil))
	require.Equal(s.t, records{"a": {2}, "b": {1}}, s.load())
}

func takeOverStopsSaves(s subject) {
	for round := range 10 {
		s := s.on(fmt.Sprint(round))
		s.lease("ann", 0)
		var last records
		started, stopped := make(chan struct{}), make(chan struct{})
		start := sync.OnceFunc(func() { close(started) })
		go func() {
			defer close(stopped)
			defer start()
			for i, began := 0, time.Now(); assert.Less(s.t, time.Since(began), waitLimit, "saves are never refused"); i++ {
				next := records{"a": fmt.Append(nil, i), "b": fmt.Append(nil, i)}
				if saved, err := s.store.Save(s.t.Context(), s.queue, "ann", next); !assert.NoError(s.t, err) || !saved {
					return
				}
				last = next
				start()
			}
		}()
		<-started
		s.lease("bob", long)
		loaded := s.load()
		<-stopped
		require.Equal(s.t, last, loaded, "the new owner has read the last save that succeeded")
	}
}

func bytesAreKept(s subject) {
	queues := []string{"", "\x00", "\x00a", "\x00b", "\xff", "\xfe", "a", "A", "a ", "{a}", "}{", `\x61`, "*", strings.Repeat("é", 255)}
	want := records{"empty": {}, "large": []byte(strings.Repeat("\x00\xff", 1<<15))}
	for _, name := range []string{"owner", "until", "call", "r:k", "k", "K", "k ", "*", "NULL", `"{a,b}'\`, "ключ🔑", strings.Repeat("k", 512)} {
		want[name] = []byte(name)
	}
	for _, queue := range queues {
		s, owner := s.on(queue), fmt.Sprintf(`é:'\x %q`, queue[:min(len(queue), 4)])
		require.Empty(s.t, s.load(), "queue %q", queue)
		require.Equal(s.t, leased{"", true}, s.lease(owner, long), "queue %q", queue)
		require.True(s.t, s.save(owner, want))
		require.Equal(s.t, want, s.load())
		require.Equal(s.t, owner, s.owner())
	}
}

func manyRecords(s subject) {
	s.lease("ann", long)
	want, deletes := records{}, records{}
	for part := range 5 {
		some := records{}
		for i := range 1000 {
			some[fmt.Sprint(part, "/", i)] = fmt.Append(nil, i)
		}
		require.True(s.t, s.save("ann", some))
		maps.Copy(want, some)
	}
	require.Equal(s.t, want, s.load())
	for name := range want {
		deletes[name] = nil
	}
	require.True(s.t, s.save("ann", deletes))
	require.Empty(s.t, s.load())
	require.Equal(s.t, "ann", s.owner())
}

func endedContextFails(s subject) {
	ctx, cancel := context.WithCancel(s.t.Context())
	cancel()
	_, err := s.store.Owner(ctx, s.queue)
	require.ErrorIs(s.t, err, context.Canceled)
	_, _, err = s.store.Lease(ctx, s.queue, "ann", long)
	require.ErrorIs(s.t, err, context.Canceled)
	_, err = s.store.Load(ctx, s.queue)
	require.ErrorIs(s.t, err, context.Canceled)
	_, err = s.store.Save(ctx, s.queue, "ann", records{"k": {1}})
	require.ErrorIs(s.t, err, context.Canceled)
	require.True(s.t, s.lease("ann", long).held, "the store still works")
}

func agreesWithModel(s subject) {
	random := rand.New(rand.NewPCG(1, 2))
	owner, running, want := "", false, records{}
	for step := range 150 {
		who := []string{"ann", "bob", "cy"}[random.IntN(3)]
		if random.IntN(2) == 0 {
			ttl, held := long*time.Duration(random.IntN(2)), who == owner || !running
			require.Equal(s.t, leased{owner, held}, s.lease(who, ttl), "step %d", step)
			if held {
				owner, running = who, ttl > 0
			}
			continue
		}
		changes := records{}
		for range random.IntN(4) {
			changes[fmt.Sprint(random.IntN(5))] = [][]byte{nil, {byte(step)}}[random.IntN(2)]
		}
		saved := owner == "" || owner == who
		require.Equal(s.t, saved, s.save(who, changes), "step %d", step)
		if saved {
			maps.Copy(want, changes)
			maps.DeleteFunc(want, func(_ string, record []byte) bool { return record == nil })
		}
		require.Equal(s.t, want, s.load(), "step %d", step)
	}
}
