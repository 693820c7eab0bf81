package ticket

import (
	"slices"
	"sort"
	"time"
)

// Backlog is those of a key's tickets whose messages wait, nearly in order, in one backlog queue.
type Backlog struct {
	// Queue is which of the work queue's backlog queues it is, from 1.
	Queue   int     `json:"queue"`
	Tickets Numbers `json:"tickets"`
	// Largest is the size of the largest body.
	Largest int `json:"largest"`
	// Expires is when the broker will have sent the last of them back by itself.
	Expires time.Time `json:"expires"`
}

// Numbers is a set of ticket numbers, as ascending ranges that include both their ends.
type Numbers [][2]uint64

// rangeFrom returns the index of the first range that ends at n or later.
func (s Numbers) rangeFrom(n uint64) int {
	return sort.Search(len(s), func(i int) bool { return s[i][1] >= n })
}

// Has reports whether n is in the set.
func (s Numbers) Has(n uint64) bool {
	i := s.rangeFrom(n)
	return i < len(s) && s[i][0] <= n
}

// Lowest needs a set that is not empty.
func (s Numbers) Lowest() uint64 { return s[0][0] }

// Highest needs a set that is not empty.
func (s Numbers) Highest() uint64 { return s[len(s)-1][1] }

// CountBelow returns how many are less than n.
func (s Numbers) CountBelow(n uint64) (count int) {
	for _, r := range s {
		if r[0] < n {
			count += int(min(r[1]+1, n) - r[0])
		}
	}
	return count
}

// With returns the set with n added. It may change s.
func (s Numbers) With(n uint64) Numbers {
	i := s.rangeFrom(n - 1)
	j, joined := i, [2]uint64{n, n}
	for ; j < len(s) && s[j][0] <= n+1; j++ {
		joined = [2]uint64{min(joined[0], s[j][0]), max(joined[1], s[j][1])}
	}
	return slices.Replace(s, i, j, joined)
}

// Without returns the set less the numbers from one to another. It may change s.
func (s Numbers) Without(from, to uint64) Numbers {
	i := s.rangeFrom(from)
	j, kept := i, Numbers(nil)
	for ; j < len(s) && s[j][0] <= to; j++ {
		if s[j][0] < from {
			kept = append(kept, [2]uint64{s[j][0], from - 1})
		}
		if s[j][1] > to {
			kept = append(kept, [2]uint64{to + 1, s[j][1]})
		}
	}
	return slices.Replace(s, i, j, kept...)
}
