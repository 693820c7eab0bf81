package deduptest_test

import (
	"testing"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/deduptest"
)

func ExampleRun() {
	// In your own package, this is a Test function.
	_ = func(t *testing.T) {
		deduptest.Run(t, func(*testing.T) dedup.Store { return dedup.NewMemoryStore(0) })
	}
}
