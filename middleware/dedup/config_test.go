package dedup_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
)

type someInbox struct{ dedup.Inbox }

func TestABadConfigIsRefused(t *testing.T) {
	for want, config := range map[string]dedup.Config{
		"Dedup.Lease is 30ns; use":        {Lease: 30},
		"Dedup.Window is -1s; use":        {Window: -time.Second},
		"Dedup.MaxHold is -1ns; use":      {MaxHold: -1},
		`Dedup.WhenDown is "open"; use`:   {WhenDown: "open"},
		`Dedup.Key is ByHeader(""); name`: {Key: dedup.ByHeader("")},
		"Dedup.Key is ByFunc(nil); give":  {Key: dedup.ByFunc(nil)},
		"both set":                        {Store: dedup.NewMemoryStore(0), Inbox: someInbox{}},
	} {
		_, err := dedup.New(config)
		require.ErrorContains(t, err, want)
	}
}

func TestUnsetFieldsAreInherited(t *testing.T) {
	parent := dedup.Config{Store: dedup.NewMemoryStore(0), Key: dedup.ByMessageID, Window: 1, Lease: 2, MaxHold: 3, WhenDown: dedup.FailOpen}
	require.Equal(t, parent, dedup.Config{}.Or(parent))
	child := dedup.Config{Inbox: someInbox{}, Key: dedup.ByContent, Window: 4, Lease: 5, MaxHold: 6, WhenDown: dedup.FailClosed}
	require.Equal(t, child, child.Or(parent))
}

func TestNoneAndNoStoreDeduplicateNothing(t *testing.T) {
	for _, config := range []dedup.Config{{}, dedup.Config{Store: dedup.None}.Or(dedup.Config{Inbox: someInbox{}})} {
		w := newWorker(t, config, succeed)
		w.deliver(order)
		require.Equal(t, delivery.Handled, w.deliver(order).Kind)
	}
}

func TestAConfigIsReadFromText(t *testing.T) {
	const text = `{"key": " Header: Order-ID", "window": "2d", "lease": "10s", "maxhold": "1h", "whendown": "Fail-Open"}`
	store := dedup.NewMemoryStore(0)
	want := dedup.Config{Store: store, Key: dedup.ByHeader("Order-ID"), Window: 48 * time.Hour, Lease: 10 * time.Second, MaxHold: time.Hour, WhenDown: dedup.FailOpen}
	for _, codec := range []struct {
		marshal   func(any) ([]byte, error)
		unmarshal func([]byte, any) error
	}{{json.Marshal, json.Unmarshal}, {yaml.Marshal, yaml.Unmarshal}} {
		written, err := codec.marshal(want)
		require.NoError(t, err)
		for _, data := range [][]byte{[]byte(text), written} {
			config := dedup.Config{Store: store}
			require.NoError(t, codec.unmarshal(data, &config))
			require.Equal(t, want, config)
		}
		require.ErrorContains(t, codec.unmarshal([]byte(`{"key": "header"}`), new(dedup.Config)), "header:NAME")
	}
}
