package link

import (
	"fmt"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

type version struct{ major, minor int }

// Version is RabbitMQ's on the link's current or last connection. It is 0.0 before the
// first, and if the server does not say, as a proxy may not. It never blocks.
func (l *Link) Version() (major, minor int) {
	if v := l.version.Load(); v != nil {
		return v.major, v.minor
	}
	return 0, 0
}

func versionOf(server amqp091.Table) (v version) {
	if product, _ := server["product"].(string); strings.Contains(product, "RabbitMQ") {
		_, _ = fmt.Sscanf(fmt.Sprint(server["version"]), "%d.%d", &v.major, &v.minor)
	}
	return v
}

// checkServer refuses the brokers that accept our queue arguments and then ignore them.
func checkServer(server amqp091.Table) error {
	if server["product"] == "LavinMQ" {
		return fmt.Errorf("the broker is LavinMQ %v, which drops a retry whose queue is missing or full; Millpond needs RabbitMQ 3.10 or later", server["version"])
	}
	if v := versionOf(server); v != (version{}) && (v.major < 3 || v.major == 3 && v.minor < 10) {
		return fmt.Errorf("the broker is RabbitMQ %v, which has no at-least-once dead-lettering and so can lose retries; Millpond needs 3.10 or later", server["version"])
	}
	return nil
}
