package deadletter

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/topology"
)

const managementTimeout = 30 * time.Second

// management reads the broker's HTTP API.
type management struct {
	queuesURL      string // with no login in it
	user, password string
	http           *http.Client
}

// listed is a queue as the management API shows it. Its counts are some seconds old.
type listed struct {
	Name      string `json:"name"`
	Type      string `json:"type"`
	Messages  int    `json:"messages"`
	Held      int    `json:"messages_dlx"`
	Arguments struct {
		TTL      int64  `json:"x-message-ttl"`
		ReturnTo string `json:"x-dead-letter-routing-key"`
		Limit    *int   `json:"x-delivery-limit"`
	} `json:"arguments"`
}

// newManagement never quotes a URL or passes on a parser's error, as both hold the password.
func newManagement(config Config) (*management, error) {
	if config.ManagementURL == "" {
		return nil, nil
	}
	u, err := url.Parse(strings.TrimSpace(config.ManagementURL))
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" || strings.Contains(u.Path+u.RawQuery+u.Fragment, "@") {
		return nil, errors.New("the management URL is malformed; write http://user:password@host:15672, and percent-encode any of @ : / ? # % in the login")
	}
	broker, err := amqp091.ParseURI(strings.TrimSpace(config.URL))
	if err != nil {
		return nil, errors.New("the management API needs a well-formed broker URL too, for its vhost")
	}
	m := &management{user: broker.Username, password: broker.Password, http: &http.Client{Timeout: managementTimeout}}
	if u.User != nil {
		m.user = u.User.Username()
		m.password, _ = u.User.Password()
	}
	m.http.Transport = &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, TLSClientConfig: config.AMQP.TLSClientConfig.Clone()}
	root := strings.TrimSuffix(strings.TrimRight(u.EscapedPath(), "/"), "/api")
	m.queuesURL = u.Scheme + "://" + u.Host + root + "/api/queues/" + url.PathEscape(cmp.Or(config.AMQP.Vhost, broker.Vhost))
	return m, nil
}

var errNoSuchPath = errors.New("404 Not Found")

func (m *management) get(ctx context.Context, path string, into any) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, m.queuesURL+path, nil)
	if err != nil {
		return fmt.Errorf("management API: %w", err)
	}
	request.SetBasicAuth(m.user, m.password)
	response, err := m.http.Do(request)
	if err != nil {
		return fmt.Errorf("management API: %w", err)
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		err = json.NewDecoder(response.Body).Decode(into)
	case http.StatusNotFound:
		err = errNoSuchPath
	default:
		err = errors.New(response.Status)
	}
	if err != nil {
		return fmt.Errorf("management API: %s as %q: %w", request.URL, m.user, err)
	}
	return nil
}

func (m *management) queues(ctx context.Context) (queues []listed, err error) {
	err = m.get(ctx, "?columns=name,type,messages,messages_dlx,arguments", &queues)
	return queues, err
}

// deliveryLimit errs on the low side, and is neverRenew where there is none.
func (m *management) deliveryLimit(ctx context.Context, name string) (int, error) {
	var queue struct {
		listed
		// An object, or an empty array; absent until the broker first gathers statistics.
		Policy json.RawMessage `json:"effective_policy_definition"`
	}
	err := m.get(ctx, "/"+url.PathEscape(name)+"?disable_stats=true", &queue)
	switch {
	case errors.Is(err, errNoSuchPath):
		return 2, nil // AMQP will say if the queue is missing
	case err != nil:
		return 0, err
	case queue.Type == "classic":
		return neverRenew, nil
	case queue.Type == "stream":
		return 0, fmt.Errorf("%q is a stream, from which messages cannot be taken", name)
	case queue.Policy == nil:
		return 2, nil
	}
	var policy struct {
		Limit *int `json:"delivery-limit"`
	}
	_ = json.Unmarshal(queue.Policy, &policy)
	const defaultLimit = 20 // from RabbitMQ 4.0
	limit := *cmp.Or(queue.Arguments.Limit, policy.Limit, new(defaultLimit))
	if policy.Limit != nil {
		limit = min(limit, *policy.Limit)
	}
	return max(limit, 0), nil // -1 means none on 4.x, but zero on 3.x
}

// workQueues finds the queues that have a DLQ or a tier, even if they are gone themselves.
func workQueues(scheme topology.Scheme, all []listed) map[string]bool {
	before, after, _ := strings.Cut(scheme.DLQ("\n").Name, "\n")
	found := map[string]bool{}
	for _, q := range all {
		if _, isTier := q.asTier(scheme); isTier {
			found[q.Arguments.ReturnTo] = true
		} else if name, ok := strings.CutPrefix(q.Name, before); ok && len(q.Name) < topology.MaxName {
			if name, ok = strings.CutSuffix(name, after); ok && name != "" {
				found[name] = true
			}
		}
	}
	return found
}
