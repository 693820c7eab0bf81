package deadletter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/topology"
)

// ErrNoDestination means that a message does not say where a replay should send it. [ReplayOptions.To] can.
var ErrNoDestination = errors.New("it names no queue that is sure to have failed it")

// Destination is where a replay sends a message, unless told otherwise: an output to where it
// was going, and any other to the queue that failed it. An empty exchange means the queue that
// the routing key names. It reports false if the message does not say.
func (m Message) Destination() (topology.Destination, bool) {
	to := topology.Destination{RoutingKey: m.Queue}
	if m.Output || (m.delayed && m.Queue == "") {
		to = topology.Destination{Exchange: m.Exchange, RoutingKey: m.RoutingKey}
	}
	return to, to != topology.Destination{}
}

func (o ReplayOptions) destination(m *Message) (topology.Destination, error) {
	if o.To != "" {
		return topology.Destination{RoutingKey: o.To}, nil
	}
	to, known := m.Destination()
	switch {
	case !known:
		return topology.Destination{}, ErrNoDestination
	case max(len(to.Exchange), len(to.RoutingKey)) > queuespec.MaxName:
		return topology.Destination{}, fmt.Errorf("%w, only a name that is too long", ErrNoDestination)
	}
	return to, nil
}

// queueFinder names the queue of a message that records only its route, as Spring's do. To
// publish on that route would repeat the message in every other queue that is bound there.
type queueFinder struct {
	api    *managementAPI
	routes map[string]management.Routes
}

func (s *Source) newQueueFinder(options ReplayOptions) queueFinder {
	if options.To != "" {
		return queueFinder{}
	}
	return queueFinder{s.client.management, map[string]management.Routes{}}
}

// fill sets the Queue of each message whose route leads to just one.
func (f queueFinder) fill(ctx context.Context, messages []Message) error {
	for i := range messages {
		m := &messages[i]
		if f.api == nil || !m.routeOnly || m.Queue != "" {
			continue
		}
		routes, known := f.routes[m.Exchange]
		if !known {
			var err error
			if routes, err = f.api.Routes(ctx, m.Exchange); err != nil && !errors.Is(err, management.ErrNotFound) {
				return err
			}
			f.routes[m.Exchange] = routes
		}
		m.Queue = routes.OnlyQueue(m.RoutingKey)
	}
	return nil
}

// DestinationCount is how many messages a replay would send to one place.
type DestinationCount struct {
	// Destination is zero for the messages that have none; see [ErrNoDestination].
	topology.Destination
	Count int
}

// Destinations counts the matching messages by where [Source.Replay] would send them, the
// largest count first. It sends nothing. What was read is returned even with an error.
func (s *Source) Destinations(ctx context.Context, filter Filter, options ReplayOptions) ([]DestinationCount, error) {
	counts, finder := map[topology.Destination]DestinationCount{}, s.newQueueFinder(options)
	_, err := s.run(ctx, task{filter: filter, onProgress: options.OnProgress, act: func(matches []Message) ([]int, error) {
		if err := finder.fill(ctx, matches); err != nil {
			return nil, err
		}
		for i := range matches {
			to, _ := options.destination(&matches[i])
			counts[to] = DestinationCount{to, counts[to].Count + 1}
		}
		return nil, nil
	}})
	return slices.SortedFunc(maps.Values(counts), func(a, b DestinationCount) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Exchange, b.Exchange), cmp.Compare(a.RoutingKey, b.RoutingKey))
	}), err
}
