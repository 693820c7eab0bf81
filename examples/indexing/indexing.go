// Package indexing keeps a search index in step with a catalog. It is what the two
// programs, producer and consumer, agree on.
package indexing

import "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"

// The routing keys of events, and the header in which Spring AMQP puts a correlation ID.
const (
	Save              = "product.save"
	Remove            = "product.remove"
	CorrelationHeader = "spring_returned_message_correlation"
)

// Event says that a product has changed.
type Event struct {
	Product string `json:"product"`
	Version int    `json:"version"`
}

// AMQP describes the topic exchange "catalog" and its queue "indexing".
func AMQP(url string) amqp.Config {
	config := amqp.NewDurableTopicConfig(url, "catalog", "indexing")
	config.Exchange.Durable = true
	return config
}
