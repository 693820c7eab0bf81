package behaviour

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
)

// downstream runs produce on two copies of one input, and returns the UUIDs that a deduplicating reader handles.
func downstream(t *testing.T, produce func(run int, in *message.Message) outputs) []string {
	s := &service{t: t}
	config := newConfig()
	config.Handlers = map[string]millpond.Policy{"reader": withDedup()}
	var err error
	s.pond, err = inMemory(t, config)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	var seen list[string]
	var runs atomic.Int32
	router := s.router()
	router.AddHandler("writer", "in", s.subscriber(millpond.SubscriberConfig{}), "out", s.Publisher(), func(msg *message.Message) (outputs, error) {
		return produce(int(runs.Add(1)), msg), nil
	})
	router.AddConsumerHandler("reader", "out", s.subscriber(millpond.SubscriberConfig{}), func(msg *message.Message) error {
		seen.add(msg.UUID)
		return nil
	})
	s.run(router)
	s.send("job", "job")
	time.Sleep(time.Minute)
	return seen.all()
}

func mail(uuid, to string) *message.Message {
	msg := message.NewMessage(uuid, []byte("hello"))
	msg.Metadata.Set("to", to)
	return msg
}

func TestOutputsInAnotherOrderAreDuplicates(t *testing.T) {
	instantly(t, func(t *testing.T) {
		assert.Len(t, downstream(t, func(run int, _ *message.Message) outputs {
			all := outputs{mail(watermill.NewUUID(), "ann"), mail(watermill.NewUUID(), "bob")}
			if run == 2 {
				slices.Reverse(all)
			}
			return all
		}), 2)
	})
}

func TestOutputsWhoseHeaderIsTheirUUIDAreDistinct(t *testing.T) {
	instantly(t, func(t *testing.T) {
		assert.Equal(t, []string{"ann", "bob"}, downstream(t, func(run int, _ *message.Message) outputs {
			to := []string{"ann", "bob"}[run-1]
			return outputs{mail(to, to)}
		}))
	})
}

func TestOutputsThatShareTheirMetadataAreOutputs(t *testing.T) {
	instantly(t, func(t *testing.T) {
		s := newService(t, inMemory, steps(20*ms))
		var calls atomic.Int32
		router := s.router()
		router.AddHandler("handler", "in", s.subscriber(millpond.SubscriberConfig{}), "nowhere", s.Publisher(), func(in *message.Message) (outputs, error) {
			calls.Add(1)
			a, b := message.NewMessage("a", []byte("a")), message.NewMessage("b", []byte("b"))
			a.Metadata, b.Metadata = in.Metadata, in.Metadata
			return outputs{a, b}, nil
		})
		s.run(router)
		s.send("job")
		time.Sleep(time.Minute)
		assert.EqualValues(t, 1, calls.Load())
	})
}
