package deadletter

import (
	"slices"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/wire"
)

// lastDeath returns the broker's latest entry in x-death, or nil, and its time in whole seconds.
func lastDeath(headers amqp091.Table) (death amqp091.Table, at time.Time) {
	if deaths, _ := headers["x-death"].([]any); len(deaths) > 0 {
		death, _ = deaths[0].(amqp091.Table)
		at, _ = death["time"].(time.Time)
	}
	return death, at
}

// failingDeath returns the entry in x-death of the queue whose consumer failed the message, or nil
// if that is in doubt. Expiry and overflow prove nothing: that is also how a message leaves a wait queue.
func failingDeath(headers amqp091.Table) amqp091.Table {
	deaths, _ := headers["x-death"].([]any)
	var failures []amqp091.Table
	for i, entry := range deaths {
		death, _ := entry.(amqp091.Table)
		if !isFailure(death) {
			continue
		}
		if i == 0 {
			return death
		}
		failures = append(failures, death)
	}
	// It has moved on since, and may have come back to any of them.
	if len(failures) == 0 || slices.ContainsFunc(failures, func(death amqp091.Table) bool {
		return wire.Text(death["queue"]) != wire.Text(failures[0]["queue"])
	}) {
		return nil
	}
	return failures[0]
}

func isFailure(death amqp091.Table) bool {
	reason := wire.Text(death["reason"])
	return reason == "rejected" || reason == "delivery_limit"
}
