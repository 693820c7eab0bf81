package millpond

import (
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"

	"github.com/millpond-go/millpond/internal/policies"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/rabbitmq"
	"github.com/millpond-go/millpond/topology"
)

// Config sets up a [Pond]. With only AMQP set, a failed message is retried after 1s, 10s,
// 1m, 10m and 1h, and then parked.
type Config struct {
	// AMQP is the service's own watermill-amqp config.
	AMQP amqp.Config
	// FailoverURLs are other nodes of the cluster, tried in turn with the URL in AMQP.
	FailoverURLs []string
	// ManagementURL is the root of the broker's management API, as in http://host:15672. With it, a
	// broker policy that would lose messages is refused at start-up, and logged if it comes later.
	// With no login in it, that of AMQP is used. Empty leaves broker policies unchecked.
	ManagementURL string
	// Default is the policy of every handler that Handlers does not name.
	Default Policy
	// Handlers holds policies by router handler name. Their unset fields come from Default.
	Handlers map[string]Policy
	// Scheme names the tiers, the DLQs and the ladder. Zero gives orders.retry.5m and orders.dlq.
	Scheme topology.Scheme
	// OnOutcome, if set, hears what became of each delivery, and of each pause and resume.
	// It is called concurrently, before the ack, so it should be quick. A short retry's
	// own outcome can overtake the report that sent it to wait.
	OnOutcome func(Outcome)
	// Logger gets the first line of each kind, such as a retry, and then counts. Nil means slog.Default().
	Logger *slog.Logger
}

// Policy is how one handler's failures and duplicates are dealt with.
type Policy struct {
	Retry retry.Config
	// Dedup is on where a Store or an Inbox is given.
	Dedup  dedup.Config
	Poison poison.Config
	Brake  brake.Config
	// Order is on where a Key is given.
	Order order.Config
	// Limit is on where a Rate is given.
	Limit limit.Config
	// Timeout cancels the context of a call that has run this long. The error that the call then
	// returns is a failure like any other, and matches [ErrTimeout]. Zero means none, as does [NoTimeout].
	Timeout time.Duration `json:",omitzero" yaml:",omitempty"`
	// Skip leaves the handler alone. It is the one field that is not inherited, so that
	// Default can skip all but the handlers that are named.
	Skip bool
}

// NoTimeout turns off the Timeout that a policy would otherwise inherit.
const NoTimeout = policies.NoTimeout

// ErrTimeout is the cause of a call's context once it has run for Policy.Timeout.
var ErrTimeout = policies.ErrTimeout

type (
	// Outcome is one report to Config.OnOutcome. Its kinds are constants of package delivery.
	Outcome = delivery.Outcome
	// SubscriberConfig sets up a subscriber; see [Pond.NewSubscriber].
	SubscriberConfig = rabbitmq.SubscriberConfig
	// PublisherConfig sets up a publisher; see [Pond.NewPublisher].
	PublisherConfig = rabbitmq.PublisherConfig
)
