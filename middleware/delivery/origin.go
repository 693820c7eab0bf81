package delivery

import (
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/contextkey"
	"github.com/millpond-go/millpond/internal/header"
)

// CauseKey is the metadata key of a message's origin stamp. On an output that a handler returned,
// it says which input that came from, and which of the run's equal outputs it is.
const CauseKey = header.Origin

// StampCauses makes pub put origin stamps on what handlers publish through it, as the pond's publisher does.
// If pub fails a handler's returned outputs, its error also becomes the reason for the retry.
func StampCauses(pub message.Publisher) message.Publisher { return stamper{pub} }

type stamper struct{ message.Publisher }

// origin is the scheduler's delivery.
type origin interface {
	Publishing(*message.Message) (isOutput bool)
	Published(error)
}

func (s stamper) Publish(topic string, messages ...*message.Message) (err error) {
	for _, msg := range messages {
		if d, ok := msg.Context().Value(contextkey.Delivery{}).(origin); ok && d.Publishing(msg) {
			defer func() { d.Published(err) }()
		}
	}
	return s.Publisher.Publish(topic, messages...)
}
