package deduptest

import (
	"fmt"
	"math/rand/v2"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
)

// agreesWithModel takes random steps on a few keys. Time is part of the walk: a step with
// a short duration is followed by its end.
func agreesWithModel(s subject) {
	const free, done = "", "done"
	for seed := range uint64(3) {
		random := rand.New(rand.NewPCG(seed, 0))
		holders := map[string]string{}
		for step := range 200 {
			key, owner := fmt.Sprint(seed, "-", random.IntN(3)), fmt.Sprint("owner", random.IntN(2))
			holder, op := holders[key], random.IntN(10)
			where := fmt.Sprintf("seed %d, step %d: %s on a key held by %q", seed, step, owner, holder)
			ttl := long
			if random.IntN(5) == 0 || (op == 9 && holder == done) {
				ttl = short
			}
			set := func(holder string) {
				if holders[key] = holder; ttl == short {
					s.outlastShort()
					holders[key] = free
				}
			}

			switch {
			case op < 4:
				want := dedup.InFlight
				switch holder {
				case free, owner:
					want = dedup.Claimed
				case done:
					want = dedup.Committed
				}
				require.Equal(s.t, want, s.claim(key, owner, ttl), where)
				if want == dedup.Claimed {
					set(owner)
				}
			case op < 6:
				require.Equal(s.t, holder == owner, s.renew(key, owner, ttl), where)
				if holder == owner {
					set(owner)
				}
			case op < 9:
				if s.release(key, owner); holder == owner {
					holders[key] = free
				}
			default:
				s.commit(key, ttl)
				set(done)
			}
		}
	}
}
