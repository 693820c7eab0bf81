package testenv

import (
	"bytes"
	"crypto/rand"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// RabbitMQ is a private broker node of the version in RABBITMQ_VERSION.
type RabbitMQ struct {
	*Server
	port, epmdPort string
}

// StartRabbitMQ starts a private broker, with the given lines added to its rabbitmq.conf.
func StartRabbitMQ(t testing.TB, extraConfLines ...string) *RabbitMQ {
	t.Helper()
	allowPrivate(t, amqpVar)
	return startNode(t, freePort(t), startEPMD(t), rand.Text(), extraConfLines)
}

// StartRabbitMQCluster starts n private nodes, joined in one cluster.
func StartRabbitMQCluster(t testing.TB, n int) []*RabbitMQ {
	t.Helper()
	allowPrivate(t, amqpVar)
	epmdPort, cookie := startEPMD(t), rand.Text()
	nodes := []*RabbitMQ{startNode(t, freePort(t), epmdPort, cookie, nil)}
	for len(nodes) < n {
		port := freePort(t)
		nodes = append(nodes, startNode(t, port, epmdPort, cookie, []string{
			"cluster_formation.peer_discovery_backend = classic_config",
			"cluster_formation.classic_config.nodes.1 = " + nodes[0].Node(),
			"cluster_formation.classic_config.nodes.2 = " + nodeName(port),
		}))
	}
	return nodes
}

// startEPMD starts the name server through which nodes and rabbitmqctl find each other, and returns its port.
func startEPMD(t testing.TB) string {
	t.Helper()
	port := freePort(t)
	newServer(t, "epmd", "", []string{port}).Start()
	return port
}

func startNode(t testing.TB, port, epmdPort, cookie string, conf []string) *RabbitMQ {
	t.Helper()
	r := &RabbitMQ{port: port, epmdPort: epmdPort}
	managementPort, distributionPort := freePort(t), freePort(t)
	args := slices.Concat([]string{port, managementPort, distributionPort, epmdPort}, conf)
	r.Server = newServer(t, "rabbitmq", "amqp://guest:guest@127.0.0.1:"+port+"/", args)
	require.NoError(t, os.WriteFile(filepath.Join(r.dir, ".erlang.cookie"), []byte(cookie), 0o400))
	r.Start()
	return r
}

// nodeName matches the name that scripts/launch gives a node.
func nodeName(port string) string { return "rabbit" + port + "@localhost" }

// Node returns the node's Erlang name, as it appears in a queue's leader and members.
func (r *RabbitMQ) Node() string { return nodeName(r.port) }

// Version returns the node's version, such as 4.2.5.
func (r *RabbitMQ) Version() string { return strings.TrimSpace(r.Ctl("version")) }

// Ctl runs rabbitmqctl on the node and returns its standard output. It fails the test if the command fails.
func (r *RabbitMQ) Ctl(args ...string) string {
	r.t.Helper()
	var stderr bytes.Buffer
	cmd := launchCommand(r.t, "rabbitmqctl", r.dir, slices.Concat([]string{r.port, r.epmdPort}, args))
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(r.t, err, "rabbitmqctl %q:\n%s%s", args, out, &stderr)
	return string(out)
}

// ShortenHolds makes the node retry a due message that it could not deliver after two
// seconds rather than three minutes. It applies to queues declared from now on, and to all after a restart.
func (r *RabbitMQ) ShortenHolds() {
	r.t.Helper()
	const settings = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 2000}]}]"
	require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, "advanced.config"), []byte(settings+"."), 0o600))
	r.Ctl("eval", "application:set_env("+settings+").")
}
