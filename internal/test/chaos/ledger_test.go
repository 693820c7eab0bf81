package chaos

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestLedgerVerdicts(t *testing.T) {
	at := func(second int) time.Time { return time.Unix(int64(1_000+second), 0) }
	success := func(retry, started int) Call { return Call{Retry: retry, Started: at(started)} }
	failure := func(due int) Call { return Call{Started: at(0), RetryDue: at(due)} }
	inbox, it := Job{Lane: Lane{Dedup: Inbox}}, []int{0}

	for name, c := range map[string]struct {
		job     Job
		calls   []Call
		parked  bool
		effects int
		want    Summary
	}{
		"on time":            {calls: []Call{failure(5), success(1, 5)}, want: Summary{Handled: 1}},
		"handled twice":      {calls: []Call{success(0, 0), success(0, 1)}, want: Summary{Handled: 1, Repeats: 1}},
		"doomed and parked":  {job: Job{Doomed: true}, parked: true, want: Summary{Parked: 1}},
		"never seen":         {want: Summary{Lost: it}},
		"never came back":    {calls: []Call{failure(5)}, want: Summary{Lost: it}},
		"rolled back":        {job: inbox, calls: []Call{success(0, 0)}, want: Summary{Lost: it}},
		"early retry":        {calls: []Call{failure(5), success(1, 4)}, want: Summary{Handled: 1, Early: it}},
		"early delivery":     {job: Job{NotBefore: at(5)}, calls: []Call{success(0, 4)}, want: Summary{Handled: 1, Early: it}},
		"unearned retry":     {calls: []Call{success(1, 9)}, want: Summary{Handled: 1, Early: it}},
		"healthy but parked": {calls: []Call{success(0, 0)}, parked: true, want: Summary{Handled: 1, HealthyParked: it}},
		"two rows": {
			job: inbox, calls: []Call{success(0, 0), success(0, 1)}, effects: 2,
			want: Summary{Handled: 1, Repeats: 1, RepeatedEffects: it},
		},
		"a failed call's row": {job: inbox, calls: []Call{failure(5)}, effects: 1, want: Summary{Handled: 1, RepeatedEffects: it}},
	} {
		t.Run(name, func(t *testing.T) {
			var ledger Ledger
			ledger.Sending(c.job)
			ledger.Confirmed(0)
			for _, call := range c.calls {
				ledger.Called(call)
			}
			if c.parked {
				ledger.Parked(0)
			}
			ledger.Effects(0, c.effects)
			c.want.Confirmed, c.want.Calls = 1, len(c.calls)
			assert.Equal(t, c.want, ledger.Summary())
		})
	}
}
