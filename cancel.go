package millpond

import (
	"context"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/policies"
	"github.com/millpond-go/millpond/middleware/dedup"
)

// ErrCannotCancel means that the pond's set-up could not keep a cancelled message from its handler.
var ErrCannotCancel = policies.ErrCannotCancel

// Cancel keeps the delayed messages that have been published to topic with that UUID from
// their handlers. A later publish with the same UUID is not affected, and nor is a call that
// has begun. It cannot tell whether there is such a message.
//
// The cancellation is kept in the dedup stores of the pond's policies, so a service that
// does not handle the topic itself needs the store of the one that does.
func (p *Pond) Cancel(ctx context.Context, topic, id string) error {
	stores := p.policies.CancelStores()
	if !p.subscribes.Load() && len(stores) > 0 && !slices.ContainsFunc(stores, isShared) {
		return fmt.Errorf("millpond: %w: this pond has no subscriber, and no other process can read its memory store; use the handler's Redis or Postgres store", ErrCannotCancel)
	}
	vhosts := []string{p.home.VHost()}
	for _, client := range p.openClients() {
		vhosts = append(vhosts, client.VHost())
	}
	slices.Sort(vhosts)
	for _, vhost := range slices.Compact(vhosts) {
		if err := p.policies.Cancel(ctx, vhost, topic, id); err != nil {
			return err
		}
	}
	return nil
}

func isShared(store dedup.CancelStore) bool {
	_, inProcess := store.(interface{ InProcess() })
	return !inProcess
}

// KeepDelays wraps a publisher that stores messages for the pond's to send later, such as an
// outbox's. A delay then survives even if it was set with delay.WithContext, and [Pond.Cancel]
// also holds for a message that is still in the outbox.
func (p *Pond) KeepDelays(pub message.Publisher) message.Publisher {
	return p.policies.KeepDelays(p.home.VHost(), pub)
}
