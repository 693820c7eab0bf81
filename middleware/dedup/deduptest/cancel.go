package deduptest

import (
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
)

func runCancellations(t *testing.T, store dedup.CancelStore) {
	key, other := uuid.New().String(), uuid.New().String()
	first := time.Now().Add(long).Truncate(time.Microsecond)
	later := first.Add(time.Microsecond)
	for _, step := range []struct{ until, want time.Time }{{first, first}, {later, later}, {first, later}} {
		require.NoError(t, store.Cancel(t.Context(), key, step.until))
		cancelled, err := store.Cancelled(t.Context(), []string{other, key, key})
		require.NoError(t, err)
		require.Len(t, cancelled, 1)
		require.Equal(t, step.want.UnixMicro(), cancelled[key].UnixMicro(), "the latest time is kept, to the microsecond")
	}
}
