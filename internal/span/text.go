package span

import (
	"encoding/json"
	"time"
)

// Text is a duration that a configuration file gives as text.
type Text time.Duration

// UnmarshalText implements [encoding.TextUnmarshaler].
func (t *Text) UnmarshalText(text []byte) error {
	d, err := Parse(string(text))
	*t = Text(d)
	return err
}

// UnmarshalJSON also takes the nanoseconds that encoding/json writes for a duration.
func (t *Text) UnmarshalJSON(data []byte) error {
	var text string
	if data[0] != '"' {
		return json.Unmarshal(data, (*int64)(t))
	}
	if err := json.Unmarshal(data, &text); err != nil {
		return err
	}
	return t.UnmarshalText([]byte(text))
}
