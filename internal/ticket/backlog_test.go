package ticket

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestNumbersAgreeWithAPlainSet(t *testing.T) {
	const most = 40
	random := rand.New(rand.NewPCG(1, 2))
	var numbers Numbers
	var plain [most + 10]bool
	for range 2000 {
		if n := 1 + random.Uint64N(most); random.IntN(4) > 0 {
			numbers, plain[n] = numbers.With(n), true
		} else {
			to := n + random.Uint64N(5)
			numbers = numbers.Without(n, to)
			clear(plain[n : to+1])
		}
		below, ranges := 0, 0
		for n := uint64(1); n < most+2; n++ {
			require.Equal(t, plain[n], numbers.Has(n), "%d in %v", n, numbers)
			require.Equal(t, below, numbers.CountBelow(n))
			if plain[n] {
				below++
			}
			if plain[n] && !plain[n-1] {
				ranges++
			}
		}
		require.Len(t, numbers, ranges)
	}
}
