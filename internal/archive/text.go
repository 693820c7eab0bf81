package archive

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"
	"unicode/utf8"
)

// Text is any bytes: a JSON string where that can hold them, and else {"base64": "…"}.
type Text string

// isPlain leaves out NUL, which Postgres refuses in JSON.
func isPlain(text string) bool { return utf8.ValidString(text) && !strings.Contains(text, "\x00") }

func encodeText(text string) any {
	if isPlain(text) {
		return text
	}
	return tagged("base64", base64.StdEncoding.EncodeToString([]byte(text)))
}

// MarshalJSON implements [json.Marshaler].
func (t Text) MarshalJSON() ([]byte, error) { return json.Marshal(encodeText(string(t))) }

// UnmarshalJSON implements [json.Unmarshaler].
func (t *Text) UnmarshalJSON(data []byte) error {
	var form any
	if err := json.Unmarshal(data, &form); err != nil {
		return err
	}
	value, err := decodeValue(form)
	text, ok := value.(string)
	if err != nil || !ok {
		return errors.New(`a body, route or property must be a string or {"base64": "…"}`)
	}
	*t = Text(text)
	return nil
}
