package rabbitmq

import (
	"strconv"

	"github.com/millpond-go/millpond/internal/wire"
)

// AMQP cannot show a delivery limit that a policy sets, and few are lower than this.
const returnsUnderAnUnknownLimit = 3

// nearsDeliveryLimit reports that a message which has been returned so often needs a copy,
// whose count starts again, before its quorum queue drops it.
func (q *workQueue) nearsDeliveryLimit(returns int) bool {
	limit, err := strconv.Atoi(wire.Text(q.config.Arguments["x-delivery-limit"]))
	switch {
	case err != nil:
		return returns >= returnsUnderAnUnknownLimit
	case limit < 0:
		return false
	}
	return returns >= max(1, limit*3/4)
}
