package testenv

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"
)

// Without keep-alives it leaves no goroutine for a leak check to find.
var managementClient = &http.Client{
	Timeout:   2 * time.Minute,
	Transport: &http.Transport{DisableKeepAlives: true},
}

// ManagementURL returns the root of the shared broker's management server, with credentials and without /api.
func ManagementURL(t testing.TB) string {
	t.Helper()
	return strings.TrimSuffix(sharedURL(t, managementVar), "/")
}

// Management makes one call to the shared broker's management API, and fails the test unless it succeeds.
// The path may leave out its leading /api. Body and into are JSON, and either may be nil.
func Management(t testing.TB, method, path string, body, into any) {
	t.Helper()
	var payload bytes.Buffer
	if body != nil {
		require.NoError(t, json.NewEncoder(&payload).Encode(body))
	}
	path = "/api/" + strings.TrimPrefix(strings.TrimPrefix(path, "/"), "api/")
	// Not t.Context: that has ended by the time cleanups call this.
	req, err := http.NewRequest(method, ManagementURL(t)+path, &payload)
	require.NoError(t, err)
	req.Header.Set("Content-Type", "application/json")

	resp, err := managementClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	if resp.StatusCode >= http.StatusMultipleChoices {
		t.Fatalf("%s %s: %s: %s", method, path, resp.Status, answer)
	}
	if into != nil {
		require.NoError(t, json.Unmarshal(answer, into), "%s %s", method, path)
	}
}

// VHost returns the vhost of an AMQP URL, escaped for a management path. It panics on a malformed URL.
func VHost(amqpURL string) string {
	uri, err := amqp091.ParseURI(amqpURL)
	if err != nil {
		panic(err)
	}
	return url.PathEscape(uri.Vhost)
}
