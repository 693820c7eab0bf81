package management

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Queue is a queue as the API shows it.
type Queue struct {
	Name      string        `json:"name"`
	Type      string        `json:"type"`
	Arguments amqp091.Table `json:"arguments"`
	// The counts are some seconds old. They are nil while the broker has no statistics of the queue.
	Messages  *int `json:"messages"`
	Held      *int `json:"messages_dlx"`
	Consumers *int `json:"consumers"`
	// State is "down" or "minority", among others, for a queue that cannot answer.
	State string `json:"state"`
	// Policy is an object, or an empty array. It is absent until the broker first gathers statistics.
	Policy json.RawMessage `json:"effective_policy_definition"`
}

// Queues lists the queues, without their policies.
func (c *Client) Queues(ctx context.Context) (queues []Queue, err error) {
	err = c.call(ctx, http.MethodGet, "queues", "?columns=name,type,arguments,messages,messages_dlx,consumers,state", nil, &queues)
	return queues, err
}

// Queue returns one queue, without its counts.
func (c *Client) Queue(ctx context.Context, name string) (queue Queue, err error) {
	err = c.call(ctx, http.MethodGet, "queues", "/"+url.PathEscape(name)+"?disable_stats=true", nil, &queue)
	return queue, err
}

// Number reads a whole number among a queue's arguments or a policy's keys, whether it came from JSON or from Go.
func Number(table map[string]any, key string) (n int64, ok bool) {
	switch value := table[key].(type) {
	case int64:
		return value, true
	case float64:
		return int64(min(value, 1<<62)), true
	}
	return 0, false
}
