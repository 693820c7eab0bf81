package chaos

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestLedgerJudgesOrder(t *testing.T) {
	at := func(second int) time.Time { return time.Unix(int64(1_000+second), 0) }
	// A job's ID is its place. Worker 1 is frozen at second 100.
	ran := func(job, worker, from, to int) Call {
		return Call{Job: job, Worker: worker, Started: at(from), Ended: at(to)}
	}
	// inTurn makes calls that follow one another. A negative job fails.
	inTurn := func(jobs ...int) (calls []Call) {
		for i, job := range jobs {
			calls = append(calls, ran(max(job, -job), 1, i, i+1))
			if job < 0 {
				calls[i].RetryDue = at(i + 1)
			}
		}
		return calls
	}

	for name, c := range map[string]struct {
		calls []Call
		want  []int
	}{
		"retries":                         {inTurn(1, -2, -2, 2, 3), nil},
		"the latest again, in order":      {inTurn(1, 2, 3, 2, 3, 4), nil},
		"the first is not first":          {inTurn(2), []int{2}},
		"a gap":                           {inTurn(1, 3), []int{3}},
		"a retry is overtaken":            {inTurn(-1, 2, 1, 2), []int{2}},
		"even by a call that fails":       {inTurn(-1, -2, 1, 2), []int{2}},
		"a stray repeat":                  {inTurn(1, 2, 1, 3), []int{1}},
		"a stray repeat at the end":       {inTurn(1, 2, 1), []int{1}},
		"a repeat that leaves one out":    {inTurn(1, 2, 3, 1, 3), []int{1}},
		"two calls at once":               {[]Call{ran(1, 1, 0, 5), ran(1, 2, 1, 2)}, []int{1}},
		"a frozen call is overtaken":      {[]Call{ran(1, 1, 99, 110), ran(1, 2, 105, 106), ran(2, 2, 106, 107)}, nil},
		"a frozen call is left out":       {[]Call{ran(1, 1, 99, 110), ran(2, 2, 106, 107)}, []int{2}},
		"another worker's was not frozen": {[]Call{ran(1, 3, 99, 110), ran(1, 2, 105, 106)}, []int{1}},
		"a call begins on waking":         {[]Call{ran(1, 2, 105, 106), ran(2, 2, 106, 107), ran(1, 1, 110, 111)}, []int{1}},
	} {
		t.Run(name, func(t *testing.T) {
			var ledger Ledger
			ledger.Froze(Freeze{1, at(100)})
			for _, call := range c.calls {
				ledger.Sending(Job{ID: call.Job, Key: "k", Place: call.Job})
				ledger.Called(call)
			}
			assert.Equal(t, c.want, ledger.Summary().OutOfOrder)
		})
	}
}
