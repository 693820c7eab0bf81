package pgstore

import (
	"log/slog"
	"math"
	"time"
)

// Config names a table and says how to keep it small. Its zero value works.
type Config struct {
	// Table is the table's exact name. Zero means millpond_dedup for a store, and millpond_inbox for an inbox.
	Table string
	// Schema is the exact name of an existing schema. Zero leaves it to the search path.
	Schema string
	// SweepEvery is how often expired keys are deleted while the table is in use.
	// Zero means 10s; [NoSweep] leaves it to you.
	SweepEvery time.Duration
	// Logger hears of sweeps that fail. Nil means slog.Default().
	Logger *slog.Logger
}

// NoSweep never deletes expired keys. They no longer count, but they take up room.
const NoSweep time.Duration = math.MaxInt64

const defaultSweepEvery = 10 * time.Second
