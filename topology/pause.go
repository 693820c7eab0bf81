package topology

import (
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/queuespec"
)

// PauseMarker exists while a work queue is paused for every instance. It keeps no message.
func (s Scheme) PauseMarker(queue string) Queue {
	return Queue{
		Name:      queuespec.Fill(s.withDefaults().Prefix+".paused.{queue}", queue),
		Arguments: amqp091.Table{"x-queue-type": "quorum", "x-message-ttl": int64(0)},
	}
}

// PauseCounter gains an empty message each time that any queue is paused or resumed. Instances look
// for markers when its count has changed.
func (s Scheme) PauseCounter() Queue {
	return Queue{Name: s.withDefaults().Prefix + ".pauses", Arguments: amqp091.Table{"x-queue-type": "quorum"}}
}
