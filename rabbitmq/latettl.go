package rabbitmq

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/millpond-go/millpond/internal/scheduler"
)

// Before RabbitMQ 4.2, a new quorum queue takes messages a moment before it has its TTL, and
// anyone but its creator can publish in that moment. Such a message never expires, and
// blocks all that follow it.
const ttlSetWithin = time.Second

// setsTTLLate is true of an unknown version, 0.0, too.
func setsTTLLate(major, minor int) bool { return major < 4 || major == 4 && minor < 2 }

// applyTTLGuard runs just before sending, since a reconnect can bring another version.
func (c *Client) applyTTLGuard(ctx context.Context, out *outgoing, declared declarations) error {
	if out.firstTTL == 0 {
		return nil
	}
	if _, err := c.publish.Conn(ctx); err != nil {
		return fmt.Errorf("%w: %w", ErrUnconfirmed, err)
	}
	if !setsTTLLate(c.publish.Version()) {
		return nil
	}
	out.Expiration = strconv.FormatInt(out.firstTTL.Milliseconds(), 10)
	// The broker removes the expiration on the way out of the first queue, so the
	// message must not reach a later one of the ladder while that is brand new.
	for _, later := range declared[min(1, len(declared)):] {
		if wait := time.Until(later.firstSeen.Add(ttlSetWithin - out.firstTTL)); wait > 0 {
			if err := scheduler.Sleep(ctx, wait); err != nil {
				return err
			}
		}
	}
	return nil
}
