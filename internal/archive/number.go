package archive

import (
	"encoding/json"
	"fmt"
	"strings"
)

// These are whole numbers that other tools may have rewritten as 2.0 or "2".
type (
	whole int64
	octet uint8
)

func (n *whole) UnmarshalJSON(data []byte) error { return unmarshalWhole(data, (*int64)(n)) }
func (n *octet) UnmarshalJSON(data []byte) error { return unmarshalWhole(data, (*uint8)(n)) }

func unmarshalWhole[T int64 | uint8](data []byte, into *T) error {
	number := json.Number("0") // for null
	err := json.Unmarshal(data, &number)
	if err == nil {
		*into, err = integer[T](strings.TrimSuffix(string(number), ".0"))
	}
	if err != nil {
		return fmt.Errorf("version, delivery_mode, priority and timestamp must be whole numbers: %w", err)
	}
	return nil
}
