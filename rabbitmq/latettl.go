package rabbitmq

import (
	"strconv"
	"time"
)

// Before RabbitMQ 4.2, a new quorum queue takes messages a moment before it has its TTL, and
// anyone but its creator can publish in that moment. Such a message never expires, and
// blocks all that follow it.
const ttlSetWithin = time.Second

func setsTTLLate(major, minor int) bool { return major < 4 || major == 4 && minor < 2 }

// guardTTL readies a parcel whose first queue has this TTL. The broker removes the expiration
// on the way out of that queue, so the ladder's later queues are guarded by time instead.
func (c *Client) guardTTL(p *parcel, ttl time.Duration) {
	if !c.setsTTLLate {
		return
	}
	p.Expiration = strconv.FormatInt(ttl.Milliseconds(), 10)
	p.ageFirst = p.Exchange != "" && ttl < ttlSetWithin
}
