package management

import (
	"context"
	"net/http"
	"net/url"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Exchange is an exchange as the API shows it.
type Exchange struct {
	Arguments amqp091.Table `json:"arguments"`
	// Policy is the name of the one that applies, if any.
	Policy string `json:"policy"`
}

// Exchange returns one exchange, or an error that matches [ErrNotFound].
func (c *Client) Exchange(ctx context.Context, name string) (exchange Exchange, err error) {
	err = c.call(ctx, http.MethodGet, "exchanges", "/"+url.PathEscape(name)+"?disable_stats=true", nil, &exchange)
	return exchange, err
}

// DeletePolicy removes an ordinary policy. The login needs the policymaker tag.
func (c *Client) DeletePolicy(ctx context.Context, name string) error {
	return c.call(ctx, http.MethodDelete, "policies", "/"+url.PathEscape(name), nil, nil)
}
