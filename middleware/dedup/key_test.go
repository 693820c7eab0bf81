package dedup_test

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func TestWhichMessagesAreTheSame(t *testing.T) {
	const flow, origin, originFor = "correlation_id", delivery.CauseKey, "millpond-cause-for"
	m := newMessage
	byPayload := dedup.ByFunc(func(msg *message.Message) string { return string(msg.Payload) })
	for name, test := range map[string]struct {
		key  dedup.Key
		a, b *message.Message
		same bool
	}{
		"a resend under a new UUID":            {dedup.ByContent, m("1", "x", flow, "f"), m("2", "x", flow, "f", "trace", "t"), true},
		"another payload":                      {dedup.ByContent, m("1", "x", flow, "f"), m("1", "y", flow, "f"), false},
		"another flow":                         {dedup.ByContent, m("1", "x", flow, "f"), m("1", "x", flow, "g"), false},
		"another type":                         {dedup.ByContent, m("1", "x", flow, "f", "name", "On"), m("1", "x", flow, "f", "name", "Off"), false},
		"another origin":                       {dedup.ByContent, m("1", "x", flow, "f", origin, "c.0"), m("1", "x", flow, "f", origin, "c.1"), false},
		"no flow, one UUID":                    {dedup.ByContent, m("1", "x"), m("1", "y"), true},
		"no flow, two UUIDs":                   {dedup.ByContent, m("1", "x"), m("2", "x"), false},
		"no flow, two origins":                 {dedup.ByContent, m("1", "x", origin, "c.0"), m("1", "x", origin, "c.1"), false},
		"no ID at all":                         {dedup.ByContent, m("", "x"), m("", "x"), false},
		"by default, a resend":                 {dedup.Key{}, m("1", "x", flow, "f", "h", "v"), m("1", "x", flow, "f", "h", "v"), true},
		"by default, what changes in transit":  {dedup.Key{}, m("1", "x"), m("1", "x", "traceparent", "t", "X-B3-SpanId", "s", "x-delay", "5", "_watermill_delayed_for", "1s", amqp.MetadataRedeliveredKey, "true", "millpond-retries", "1"), true},
		"by default, two UUIDs":                {dedup.Key{}, m("1", "x", flow, "f"), m("2", "x", flow, "f"), false},
		"by default, another payload":          {dedup.Key{}, m("1", "x"), m("1", "y"), false},
		"by default, another header":           {dedup.Key{}, m("1", "", "order_id", "7"), m("1", "", "order_id", "8"), false},
		"by default, another flow":             {dedup.Key{}, m("1", "x", flow, "f"), m("1", "x", flow, "g"), false},
		"by default, a flow and no UUID":       {dedup.Key{}, m("", "x", flow, "f"), m("", "x", flow, "f"), true},
		"by default, no ID at all":             {dedup.Key{}, m("", "x"), m("", "x"), false},
		"by default, one version 1 stamp":      {dedup.Key{}, m("1", "x", flow, "f", origin, "c.0"), m("2", "x", flow, "f", origin, "c.0"), false},
		"by default, two version 1 stamps":     {dedup.Key{}, m("1", "x", origin, "c.0"), m("1", "x", origin, "c.1"), false},
		"by default, a returned output":        {dedup.Key{}, m("1", "x", origin, "c.0", originFor, "uuid:1"), m("2", "x", origin, "c.0", originFor, "uuid:2"), true},
		"by default, a stamp copied to others": {dedup.Key{}, m("2", "x", origin, "c.0", originFor, "uuid:1"), m("3", "x", origin, "c.0", originFor, "uuid:1"), false},
		"correlation ID":                       {dedup.ByCorrelationID, m("1", "x", flow, "f"), m("2", "y", flow, "f"), true},
		"correlation ID missing":               {dedup.ByCorrelationID, m("1", "x"), m("1", "x"), false},
		"message ID":                           {dedup.ByMessageID, m("1", "x", flow, "f"), m("1", "y", flow, "g"), true},
		"message ID differs":                   {dedup.ByMessageID, m("1", "x", flow, "f"), m("2", "x", flow, "f"), false},
		"header":                               {dedup.ByHeader("h"), m("1", "x", "h", "v"), m("2", "y", "h", "v"), true},
		"header missing":                       {dedup.ByHeader("h"), m("1", "x"), m("1", "x"), false},
		"function":                             {byPayload, m("1", "x"), m("2", "x"), true},
		"function with no key":                 {byPayload, m("1", ""), m("1", ""), false},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorker(t, dedup.Config{Store: dedup.NewMemoryStore(0), Key: test.key}, succeed)
			require.Equal(t, delivery.Handled, w.deliver(test.a).Kind)
			require.Equal(t, test.same, w.deliver(test.b).Kind == delivery.Duplicate)
		})
	}
}

func TestTheTransportsPropertiesArePartOfTheKey(t *testing.T) {
	common := []scheduler.Properties{{CorrelationID: "f"}, {CorrelationID: "g"}, {CorrelationID: "f", Type: "x"}, {CorrelationID: "f", RoutingKey: "x"}}
	for name, c := range map[string]struct {
		key         dedup.Key
		first, next string
		more        []scheduler.Properties
	}{
		"ByContent":           {key: dedup.ByContent, first: "1", next: "2"},
		"by default":          {first: "1", next: "1", more: []scheduler.Properties{{MessageID: "a"}, {MessageID: "b"}, {Headers: map[string]any{"n": 1}}, {Headers: map[string]any{"n": 2}}}},
		"by default, no UUID": {more: []scheduler.Properties{{CorrelationID: "f", Timestamp: time.Unix(1, 0)}, {CorrelationID: "f", Timestamp: time.Unix(2, 0)}}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorker(t, dedup.Config{Store: dedup.NewMemoryStore(0), Key: c.key}, succeed)
			for _, w.properties = range append(c.more, common...) {
				require.Equal(t, delivery.Handled, w.deliver(newMessage(c.first, "x")).Kind)
				require.Equal(t, delivery.Duplicate, w.deliver(newMessage(c.next, "x")).Kind)
			}
		})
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
	newWorker(t, dedup.Config{Store: spy, Key: dedup.ByContent}, succeed).deliver(newMessage("1", "x"))
	newWorker(t, dedup.Config{Store: spy}, succeed).deliver(newMessage("1", "x", "correlation_id", "f", "h", "v"))
	require.Equal(t, []string{"OJKW_v3dgyBrGjpEyZGpAbm1Nem7gcuU", "dRWoCFIEWCDeJdfCw2IVtlCXUqox3PsG", "3PhjqaQzLGD-78igCwSi5qxXPCaO0N5j", "IXETMI5cuBy-l1aJ72KJEcCPNzqlQup2"}, spy.keys)
}
