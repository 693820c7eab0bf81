package pgstore

import (
	"fmt"
	"log/slog"
	"math"
	"strings"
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

const (
	defaultSweepEvery = 10 * time.Second

	maxName     = 63 // Postgres would cut a longer one short
	indexSuffix = "_expiry"
)

func (c Config) validate() error {
	switch maxTable := maxName - len(indexSuffix); {
	case len(c.Table) > maxTable || strings.ContainsRune(c.Table, 0):
		return fmt.Errorf("pgstore: Table is %.80q; use at most %d bytes, and no NUL", c.Table, maxTable)
	case strings.Contains(c.Table, "."):
		return fmt.Errorf("pgstore: Table is %q; put the schema's name in Schema", c.Table)
	case len(c.Schema) > maxName || strings.ContainsRune(c.Schema, 0):
		return fmt.Errorf("pgstore: Schema is %.80q; use at most %d bytes, and no NUL", c.Schema, maxName)
	case c.SweepEvery < 0:
		return fmt.Errorf("pgstore: SweepEvery is %s; use a positive duration, or pgstore.NoSweep", c.SweepEvery)
	}
	return nil
}
