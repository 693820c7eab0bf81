package delivery

import (
	"bytes"
	"context"
	"maps"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/contextkey"
	"github.com/millpond-go/millpond/internal/header"
)

// Topics lets the middlewares work on any Pub/Sub. Add it in front of them. A delayed
// copy is published to "<topic>.retry.<delay>" with Watermill's delay metadata, and a
// parked one to "<topic>.dlq". Bringing a delayed copy back to its topic is up to you,
// and a copy is only as safe as pub makes it.
func Topics(pub message.Publisher) message.HandlerMiddleware {
	return func(next message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			ctx, received := msg.Context(), msg.CopyWithContext()
			received.Payload = bytes.Clone(msg.Payload)
			maps.DeleteFunc(msg.Metadata, func(key, _ string) bool { return header.IsBookkeeping(key) })
			topics := &contextkey.TopicsValue{Handler: message.HandlerNameFromCtx(ctx), Publisher: pub, Received: received}
			msg.SetContext(context.WithValue(ctx, contextkey.Topics{}, topics))
			return next(msg)
		}
	}
}
