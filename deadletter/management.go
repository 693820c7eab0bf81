package deadletter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/topology"
)

// managementAPI is what the broker's HTTP API says of dead letters.
type managementAPI struct{ *management.Client }

// deliveryLimit errs on the low side, and is neverRenew where there is none.
func (m *managementAPI) deliveryLimit(ctx context.Context, name string) (int, error) {
	queue, err := m.Queue(ctx, name)
	switch {
	case errors.Is(err, management.ErrNotFound):
		return 2, nil // AMQP will say if the queue is missing
	case err != nil:
		return 0, err
	case queue.Type == "classic":
		return neverRenew, nil
	case queue.Type == "stream":
		return 0, fmt.Errorf("%q is a stream, from which messages cannot be taken", name)
	case queue.Policy == nil:
		return 2, nil
	}
	var policy map[string]any
	_ = json.Unmarshal(queue.Policy, &policy)
	limit, own := management.Number(queue.Arguments, "x-delivery-limit")
	switch imposed, ok := management.Number(policy, "delivery-limit"); {
	case ok && (!own || imposed < limit):
		limit = imposed
	case !own:
		limit = 20 // the default from RabbitMQ 4.0
	}
	return int(max(limit, 0)), nil // -1 means none on 4.x, but zero on 3.x
}

// workQueues finds the queues that have a DLQ or a tier, even if they are gone themselves.
func workQueues(scheme topology.Scheme, all []management.Queue) map[string]bool {
	before, after, _ := strings.Cut(scheme.DLQ("\n").Name, "\n")
	found := map[string]bool{}
	for _, q := range all {
		if workQueue, _, isTier := asTier(scheme, q); isTier {
			found[workQueue] = true
		} else if name, ok := strings.CutPrefix(q.Name, before); ok && len(q.Name) < queuespec.MaxName {
			if name, ok = strings.CutSuffix(name, after); ok && name != "" {
				found[name] = true
			}
		}
	}
	return found
}

func asTier(scheme topology.Scheme, q management.Queue) (workQueue string, tier Tier, ok bool) {
	ttl, _ := management.Number(q.Arguments, "x-message-ttl")
	delay := time.Duration(ttl) * time.Millisecond
	workQueue, _ = q.Arguments["x-dead-letter-routing-key"].(string)
	if span.Check(delay) != nil || workQueue == "" {
		return "", Tier{}, false
	}
	suffix, _ := strconv.ParseUint(q.Name[strings.LastIndex(q.Name, "p")+1:], 10, 8)
	for _, priority := range []uint8{0, uint8(suffix)} {
		if scheme.Tier(workQueue, delay, priority).Name == q.Name {
			return workQueue, Tier{Delay: delay, Priority: priority}, true
		}
	}
	return "", Tier{}, false
}
