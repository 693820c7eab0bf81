package policies

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/millpond-go/millpond/middleware/delivery"
)

// Other kinds are routine or asked for, and are logged at debug level.
var logLevels = map[delivery.Kind]slog.Level{
	delivery.Retried:      slog.LevelInfo,
	delivery.Duplicate:    slog.LevelInfo,
	delivery.Cancelled:    slog.LevelInfo,
	delivery.Resumed:      slog.LevelInfo,
	delivery.PutOff:       slog.LevelWarn,
	delivery.Requeued:     slog.LevelWarn,
	delivery.Paused:       slog.LevelWarn,
	delivery.OrderLost:    slog.LevelError,
	delivery.Blocked:      slog.LevelInfo,
	delivery.Parked:       slog.LevelError,
	delivery.OutputParked: slog.LevelError,
	delivery.Rejected:     slog.LevelError,
}

func newReporter(config Config) func(delivery.Outcome) {
	logger := config.Logger
	return func(outcome delivery.Outcome) {
		if outcome.Kind != delivery.Handled {
			logOutcome(logger, outcome)
		}
		if config.OnOutcome == nil {
			return
		}
		defer func() {
			// The message's fate is decided, and a broken hook must not undo that.
			if value := recover(); value != nil {
				logger.Error("millpond: the outcome hook panicked", "panic", value)
			}
		}()
		config.OnOutcome(outcome)
	}
}

func logOutcome(logger *slog.Logger, outcome delivery.Outcome) {
	level, ok := logLevels[outcome.Kind]
	if !ok {
		level = slog.LevelDebug
	}
	if !logger.Enabled(context.Background(), level) {
		return
	}
	attrs := []slog.Attr{slog.String("handler", outcome.Handler), slog.String("queue", outcome.Queue)}
	if outcome.Message != nil {
		attrs = append(attrs, slog.String("message", fmt.Sprintf("%.200s", outcome.Message.UUID)), slog.Int("retry", outcome.Retry))
	}
	if outcome.Delay > 0 {
		attrs = append(attrs, slog.Duration("delay", outcome.Delay))
	}
	if outcome.Err != nil {
		attrs = append(attrs, slog.String("reason", fmt.Sprintf("%.4000s", outcome.Err.Error())))
	}
	logger.LogAttrs(context.Background(), level, "millpond: "+string(outcome.Kind), attrs...)
}
