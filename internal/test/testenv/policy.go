package testenv

import (
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

// Policy is the definition of a broker policy.
type Policy = map[string]any

// SetPolicy sets a policy in the vhost of an AMQP URL on the shared broker.
func SetPolicy(t testing.TB, amqpURL, name, pattern string, priority int, definition Policy) {
	t.Helper()
	body := map[string]any{"pattern": pattern, "priority": priority, "definition": definition}
	Management(t, http.MethodPut, "policies/"+VHost(amqpURL)+"/"+url.PathEscape(name), body, nil)
}

// SetOperatorPolicy is [SetPolicy] for an operator policy.
func SetOperatorPolicy(t testing.TB, amqpURL, name, pattern string, definition Policy) {
	t.Helper()
	body := map[string]any{"pattern": pattern, "definition": definition, "apply-to": "queues"}
	Management(t, http.MethodPut, "operator-policies/"+VHost(amqpURL)+"/"+url.PathEscape(name), body, nil)
}

// ManagementURL returns the root of the node's management server, with credentials.
func (r *RabbitMQ) ManagementURL() string {
	r.t.Helper()
	conf, err := os.ReadFile(filepath.Join(r.dir, "rabbitmq.conf"))
	require.NoError(r.t, err)
	return "http://guest:guest@127.0.0.1:" + string(regexp.MustCompile(`management\.tcp\.port = (\d+)`).FindSubmatch(conf)[1])
}
