package deadletter

import (
	"cmp"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/wire"
)

// fault is what another framework wrote on a message as it moved it to an error queue.
type fault struct {
	exception, text, stack string
	handler, queue         string
	exchange, routingKey   string
	// routeOnly says that the route is the one to the failing queue, and all that is known of that queue.
	routeOnly bool
	retries   int
	at        time.Time
	// added starts the names of the headers that a replay drops, for a fresh budget of retries.
	added []string
}

// readFault reads the headers of MassTransit, NServiceBus or Spring AMQP, if d has them.
func (m *Message) readFault(d amqp091.Delivery) {
	f := fault{exchange: m.Exchange, routingKey: m.RoutingKey}
	if !f.readMassTransit(d) && !f.readNServiceBus(d.Headers) && !f.readSpring(d.Headers) {
		return
	}
	// Those headers outlast a shovel back, after which a consumer may have rejected the message.
	if last, at := lastDeath(d.Headers); isFailure(last) && !f.at.Truncate(time.Second).After(at) {
		return
	}
	summary := cmp.Or(f.exception+f.text, noReason)
	if f.exception != "" && f.text != "" {
		summary = f.exception + ": " + f.text
	}
	m.Reason = strings.TrimSpace(strings.ReplaceAll(summary+"\n"+f.stack, "\r\n", "\n"))
	m.Handler, m.Retries, m.Exchange, m.RoutingKey = f.handler, f.retries, f.exchange, f.routingKey
	m.Queue = cmp.Or(f.queue, wire.Text(failingDeath(d.Headers)["queue"]))
	m.routeOnly = f.routeOnly && m.Queue == ""
	m.Parked, m.LastFailed = f.at, f.at
	maps.DeleteFunc(m.Headers, func(name string, _ any) bool {
		return slices.ContainsFunc(f.added, func(start string) bool { return strings.HasPrefix(name, start) })
	})
}

func (f *fault) readMassTransit(d amqp091.Delivery) bool {
	header := wire.Lookup(d.Headers)
	reason := header("MT-Reason")
	if reason == "" {
		return false
	}
	f.added = []string{"MT-Reason", "MT-Redelivery-Count", "MT-Fault-ExceptionType", "MT-Fault-Message", "MT-Fault-StackTrace",
		"MT-Fault-ConsumerType", "MT-Fault-InputAddress", "MT-Fault-Timestamp", "MT-Fault-RetryCount", "MT-Fault-RedeliveryCount",
	} // not MT-Fault-Address, which is the sender's
	// It moves a message through an exchange that is named after the queue.
	suffix := "_error"
	if reason != "fault" {
		suffix = "_skipped"
	}
	if strings.HasSuffix(d.Exchange, suffix) {
		f.exchange = d.Exchange
	}
	if queue, ok := strings.CutSuffix(f.exchange, suffix); ok {
		f.queue = queue
	}
	if reason != "fault" {
		f.text = "skipped by MassTransit: " + strings.Replace(reason, "dead-letter", "no consumer took it", 1)
		return true
	}
	f.exception, f.text, f.stack = header("MT-Fault-ExceptionType"), header("MT-Fault-Message"), header("MT-Fault-StackTrace")
	f.handler = header("MT-Fault-ConsumerType")
	f.at, _ = time.Parse(time.RFC3339Nano, header("MT-Fault-Timestamp"))
	f.retries = parseCount(header("MT-Fault-RetryCount")) + max(parseCount(header("MT-Fault-RedeliveryCount")), parseCount(header("MT-Redelivery-Count")))
	// rabbitmq://host/vhost/queue, which older versions do not write.
	if address, err := url.Parse(header("MT-Fault-InputAddress")); err == nil {
		f.queue = cmp.Or(address.Query().Get("queue"), address.Path[strings.LastIndex(address.Path, "/")+1:], f.queue)
	}
	return true
}

func parseCount(text string) int {
	n, _ := strconv.ParseUint(text, 10, 24)
	return int(n)
}

func (f *fault) readNServiceBus(headers amqp091.Table) bool {
	const exception = "NServiceBus.ExceptionInfo."
	header := wire.Lookup(headers)
	if f.queue = header("NServiceBus.FailedQ"); f.queue == "" {
		return false
	}
	f.added = []string{exception, "NServiceBus.FailedQ", "NServiceBus.TimeOfFailure", "NServiceBus.Retries"}
	f.exception, f.text, f.stack = header(exception+"ExceptionType"), header(exception+"Message"), header(exception+"StackTrace")
	f.handler = cmp.Or(header(exception+"Data.Handler type"), header("NServiceBus.ProcessingEndpoint"))
	// It has a colon before the microseconds: 2026-01-31 09:00:00:123456 Z.
	if at := []byte(header("NServiceBus.TimeOfFailure")); len(at) > len(time.DateTime) {
		at[len(time.DateTime)] = '.'
		f.at, _ = time.Parse(time.DateTime+" Z", string(at))
	}
	return true
}

var (
	springListener = regexp.MustCompile(`Listener method '(?:[^'(\n]* )?([^'( \n]+)`)
	javaClass      = regexp.MustCompile(`^[\w$]+(\.[\w$]+)+`)
)

// readSpring reads what RepublishMessageRecoverer and Spring Cloud Stream write. It has no time and no queue.
func (f *fault) readSpring(headers amqp091.Table) bool {
	header := wire.Lookup(headers)
	f.text, f.stack = header("x-exception-message"), header("x-exception-stacktrace")
	if f.text+f.stack == "" {
		return false
	}
	f.added = []string{"x-exception-message", "x-exception-stacktrace", "x-original-exchange", "x-original-routingKey"}
	// The first exception is Spring's wrapper, and the message is its cause's.
	wrapper, _, _ := strings.Cut(f.stack, "\n")
	_, cause, _ := strings.Cut(f.stack, "\nCaused by: ")
	f.exception = javaClass.FindString(cmp.Or(cause, wrapper))
	if listener := springListener.FindStringSubmatch(wrapper); listener != nil {
		f.handler = listener[1]
	}
	if key, ok := headers["x-original-routingKey"]; ok {
		f.exchange, f.routingKey, f.routeOnly = header("x-original-exchange"), wire.Text(key), true
		if f.exchange == "" {
			f.queue = f.routingKey
		}
	}
	return true
}
