package health_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/health"
)

func get(probe func(func() health.Report) http.Handler, report health.Report) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	probe(func() health.Report { return report }).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	return response
}

func TestWhichStatesFailWhichProbe(t *testing.T) {
	const up, down = http.StatusOK, http.StatusServiceUnavailable
	for _, c := range []struct {
		connected   bool
		state       health.State
		err         error
		ready, live int
	}{
		{true, health.Consuming, nil, up, up},
		{true, health.StandingBy, nil, up, up},
		{true, health.Paused, nil, up, up},
		{true, health.Reconnecting, nil, down, up},
		{true, health.Stuck, health.ErrHung, down, down},
		{true, health.Stuck, nil, up, up},
		{false, health.Consuming, nil, down, up},
	} {
		report := health.Report{Connected: c.connected, Subscriptions: []health.Subscription{{State: health.Consuming}, {State: c.state, Err: c.err}}}
		assert.Equal(t, c.ready, get(health.Readiness, report).Code, "readiness of %+v", c)
		assert.Equal(t, c.live, get(health.Liveness, report).Code, "liveness of %+v", c)
	}
}

func TestAFailedProbeNamesTheSubscriptionInPlainText(t *testing.T) {
	since := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	response := get(health.Liveness, health.Report{Subscriptions: []health.Subscription{
		{Handler: "billing", Queue: "<b>orders", State: health.Stuck, Since: since, Err: health.ErrHung},
	}})
	assert.Equal(t, `handler "billing" on queue "<b>orders" is stuck since 2026-01-02T03:04:05Z`+"\n", response.Body.String())
	assert.Contains(t, response.Header().Get("Content-Type"), "text/plain")
}
