package topology

import (
	"errors"
	"fmt"
	"strings"
)

// BrokerPolicy is a RabbitMQ policy, as the management API and a definitions file have it.
type BrokerPolicy struct {
	Name       string         `json:"name"`
	Pattern    string         `json:"pattern"`
	ApplyTo    string         `json:"apply-to"`
	Priority   float64        `json:"priority"`
	Definition map[string]any `json:"definition"`
}

// HarmfulPolicy is a broker policy that would lose, misroute or hasten the messages in some of Millpond's queues.
type HarmfulPolicy struct {
	Name string `json:"name"`
	// Operator marks an operator policy, which no shield can override.
	Operator bool `json:"operator"`
	// WorkQueue is the one that Queues serve. For the ladder and the catch-all it is the scheme's prefix.
	WorkQueue string `json:"work_queue"`
	// Queues are those that it matches. They need not exist yet.
	Queues []string `json:"queues"`
	// Effects has a phrase for each harmful key, such as "expires=60000 deletes the queue with its messages".
	Effects []string `json:"effects"`
}

// String says what the policy does, and to which queues.
func (h HarmfulPolicy) String() string {
	kind, queues := "policy", fmt.Sprintf("queue %q", h.Queues[0])
	if h.Operator {
		kind = "operator policy"
	}
	if more := len(h.Queues) - 1; more > 0 {
		queues += fmt.Sprintf(" and %d more", more)
	}
	return fmt.Sprintf("the broker's %s %q harms %s: %s", kind, h.Name, queues, strings.Join(h.Effects, ", "))
}

// ErrHarmfulPolicy matches every [PolicyError].
var ErrHarmfulPolicy = errors.New("a broker policy harms Millpond's queues")

// PolicyError reports harmful policies, and how to mend them.
type PolicyError struct {
	Policies []HarmfulPolicy `json:"policies"`
	// Command is the shell command that shields the queues. It is empty if only operator policies are at fault.
	Command string `json:"command"`
}

// Error ends with the command, if there is one.
func (e *PolicyError) Error() string {
	var parts []string
	var operator bool
	for _, policy := range e.Policies {
		parts, operator = append(parts, policy.String()), operator || policy.Operator
	}
	if operator {
		parts = append(parts, "no shield can override an operator policy, so the broker's administrator must remove those keys or narrow its pattern")
	}
	if e.Command != "" {
		parts = append(parts, "to shield the queues, set AMQP_URL and RABBITMQ_MANAGEMENT_URL (with a policymaker's login) and run: "+e.Command)
	}
	return strings.Join(parts, "; ")
}

// Is makes the error match [ErrHarmfulPolicy], and [ErrDrift] too, since a policy overrides a queue's arguments.
func (e *PolicyError) Is(target error) bool { return target == ErrHarmfulPolicy || target == ErrDrift }
