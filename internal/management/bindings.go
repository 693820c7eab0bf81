package management

import (
	"context"
	"net/http"
	"net/url"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Routes is how an exchange routes.
type Routes struct {
	kind     string
	bindings []binding
}

type binding struct {
	Destination string `json:"destination"`
	Kind        string `json:"destination_type"`
	Key         string `json:"routing_key"`
}

// Routes returns an exchange's routes, or an error that matches [ErrNotFound].
func (c *Client) Routes(ctx context.Context, exchange string) (Routes, error) {
	var about struct{ Type string }
	path := "/" + url.PathEscape(exchange)
	if err := c.call(ctx, http.MethodGet, "exchanges", path+"?disable_stats=true", nil, &about); err != nil {
		return Routes{}, err
	}
	routes := Routes{kind: about.Type}
	err := c.call(ctx, http.MethodGet, "exchanges", path+"/bindings/source", nil, &routes.bindings)
	return routes, err
}

// OnlyQueue is the one queue that a routing key can reach. It is empty if there is none, or may be more.
func (r Routes) OnlyQueue(routingKey string) (queue string) {
	for _, b := range r.bindings {
		switch {
		case r.kind == amqp091.ExchangeDirect && b.Key != routingKey,
			r.kind == amqp091.ExchangeTopic && !topicMatches(b.Key, routingKey):
		case b.Kind != "queue" || (queue != "" && queue != b.Destination):
			return ""
		default:
			queue = b.Destination
		}
	}
	return queue
}

func topicMatches(pattern, routingKey string) bool {
	key := words(routingKey)
	// matched[n] says that the pattern so far matches the key's first n words.
	matched := make([]bool, len(key)+1)
	matched[0] = true
	for _, word := range words(pattern) {
		next := make([]bool, len(matched))
		for n := range next {
			if word == "#" {
				next[n] = matched[n] || (n > 0 && next[n-1])
			} else {
				next[n] = n > 0 && matched[n-1] && (word == "*" || word == key[n-1])
			}
		}
		matched = next
	}
	return matched[len(key)]
}

func words(key string) []string {
	if key == "" {
		return nil
	}
	return strings.Split(key, ".")
}
