package dedup_test

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func TestWhichMessagesAreTheSame(t *testing.T) {
	const flow, cause = "correlation_id", delivery.CauseKey
	m := newMessage
	byPayload := dedup.ByFunc(func(msg *message.Message) string { return string(msg.Payload) })
	for name, test := range map[string]struct {
		key  dedup.Key
		a, b *message.Message
		same bool
	}{
		"a resend under a new UUID": {dedup.Key{}, m("1", "x", flow, "f"), m("2", "x", flow, "f", "trace", "t"), true},
		"another payload":           {dedup.Key{}, m("1", "x", flow, "f"), m("1", "y", flow, "f"), false},
		"another flow":              {dedup.Key{}, m("1", "x", flow, "f"), m("1", "x", flow, "g"), false},
		"another type":              {dedup.Key{}, m("1", "x", flow, "f", "name", "On"), m("1", "x", flow, "f", "name", "Off"), false},
		"another cause":             {dedup.Key{}, m("1", "x", flow, "f", cause, "c.0"), m("1", "x", flow, "f", cause, "c.1"), false},
		"no flow, one UUID":         {dedup.Key{}, m("1", "x"), m("1", "y"), true},
		"no flow, two UUIDs":        {dedup.Key{}, m("1", "x"), m("2", "x"), false},
		"no flow, two causes":       {dedup.Key{}, m("1", "x", cause, "c.0"), m("1", "x", cause, "c.1"), false},
		"no ID at all":              {dedup.Key{}, m("", "x"), m("", "x"), false},
		"correlation ID":            {dedup.ByCorrelationID, m("1", "x", flow, "f"), m("2", "y", flow, "f"), true},
		"correlation ID missing":    {dedup.ByCorrelationID, m("1", "x"), m("1", "x"), false},
		"message ID":                {dedup.ByMessageID, m("1", "x", flow, "f"), m("1", "y", flow, "g"), true},
		"message ID differs":        {dedup.ByMessageID, m("1", "x", flow, "f"), m("2", "x", flow, "f"), false},
		"header":                    {dedup.ByHeader("h"), m("1", "x", "h", "v"), m("2", "y", "h", "v"), true},
		"header missing":            {dedup.ByHeader("h"), m("1", "x"), m("1", "x"), false},
		"function":                  {byPayload, m("1", "x"), m("2", "x"), true},
		"function with no key":      {byPayload, m("1", ""), m("1", ""), false},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorker(t, dedup.Config{Store: dedup.NewMemoryStore(0), Key: test.key}, succeed)
			require.Equal(t, delivery.Handled, w.deliver(test.a).Kind)
			require.Equal(t, test.same, w.deliver(test.b).Kind == delivery.Duplicate)
		})
	}
}

func TestTheTransportsPropertiesArePartOfTheKey(t *testing.T) {
	w := newWorker(t, dedup.Config{Store: dedup.NewMemoryStore(0)}, succeed)
	for _, w.source = range []delivery.Source{
		{CorrelationID: "f"}, {CorrelationID: "g"}, {CorrelationID: "f", Type: "x"}, {CorrelationID: "f", RoutingKey: "x"},
	} {
		require.Equal(t, delivery.Handled, w.deliver(newMessage("1", "x")).Kind)
		require.Equal(t, delivery.Duplicate, w.deliver(newMessage("2", "x")).Kind)
	}
}

func TestAPanicInAKeyFunctionFailsTheMessage(t *testing.T) {
	key := dedup.ByFunc(func(*message.Message) string { panic(errBroken) })
	outcome := newWorker(t, dedup.Config{Store: dedup.NewMemoryStore(0), Key: key}, succeed).deliver(order)
	require.Equal(t, delivery.Retried, outcome.Kind)
	require.ErrorIs(t, outcome.Err, errBroken)
}

type keySpy struct {
	dedup.Store
	keys []string
}

func (s *keySpy) Commit(_ context.Context, key string, _ time.Duration) error {
	s.keys = append(s.keys, key)
	return nil
}

// A change here makes a new version handle again what the old one has handled.
func TestStoredKeysDoNotChange(t *testing.T) {
	spy := &keySpy{Store: dedup.None}
	for _, key := range []dedup.Key{dedup.ByContent, dedup.ByHeader("correlation_id")} {
		newWorker(t, dedup.Config{Store: spy, Key: key}, succeed).deliver(newMessage("1", "x", "correlation_id", "f"))
	}
	newWorker(t, dedup.Config{Store: spy}, succeed).deliver(newMessage("1", "x"))
	require.Equal(t, []string{"OJKW_v3dgyBrGjpEyZGpAbm1Nem7gcuU", "dRWoCFIEWCDeJdfCw2IVtlCXUqox3PsG", "3PhjqaQzLGD-78igCwSi5qxXPCaO0N5j"}, spy.keys)
}
