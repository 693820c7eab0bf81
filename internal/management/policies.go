package management

import (
	"context"
	"net/http"
	"net/url"

	"github.com/millpond-go/millpond/topology"
)

// Policies lists the ordinary policies and the operator policies. Any login that may use the API may read them.
func (c *Client) Policies(ctx context.Context) (ordinary, operator []topology.BrokerPolicy, err error) {
	if err = c.call(ctx, http.MethodGet, "policies", "", nil, &ordinary); err == nil {
		err = c.call(ctx, http.MethodGet, "operator-policies", "", nil, &operator)
	}
	return ordinary, operator, err
}

// SetPolicy creates or replaces an ordinary policy. The login needs the policymaker tag.
func (c *Client) SetPolicy(ctx context.Context, policy topology.BrokerPolicy) error {
	return c.call(ctx, http.MethodPut, "policies", "/"+url.PathEscape(policy.Name), policy, nil)
}
