package poison_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/middleware/poison"
)

func TestActionText(t *testing.T) {
	for text, want := range map[string]poison.Action{
		"park": poison.Park, " DISCARD\r\n": poison.Discard, "Requeue": poison.Requeue, "reject": poison.Reject, " ": {},
		"Reject : Orders.DLX": poison.RejectTo("Orders.DLX"), "republish:a:b": poison.Republish("a:b"),
	} {
		var action poison.Action
		require.NoError(t, action.UnmarshalText([]byte(text)))
		assert.Equal(t, want, action, text)
	}
	for text, want := range map[string]string{"prak": `"prak" is unknown`, "republish": "a name is missing", "park:here": "only reject and republish"} {
		assert.ErrorContains(t, new(poison.Action).UnmarshalText([]byte(text)), want)
	}
}

func FuzzActionText(f *testing.F) {
	f.Add("republish: errors")
	f.Fuzz(func(t *testing.T, text string) {
		var action, again poison.Action
		if action.UnmarshalText([]byte(text)) != nil {
			return
		}
		written, err := action.MarshalText()
		require.NoError(t, err)
		require.NoError(t, again.UnmarshalText(written))
		require.Equal(t, action, again)
	})
}
