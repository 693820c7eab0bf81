package wire

import (
	"encoding/json"
	"fmt"
	"math/big"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// Text is a header's value as Watermill metadata: bytes as they are, a time in RFC 3339,
// nil as "", and a table or array as JSON.
func Text(value any) string {
	switch v := value.(type) {
	case string:
		return v
	case nil:
		return ""
	case []byte:
		return string(v)
	case time.Time:
		return v.UTC().Format(time.RFC3339)
	case amqp091.Decimal:
		scale := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(v.Scale)), nil)
		return new(big.Rat).SetFrac(big.NewInt(int64(v.Value)), scale).FloatString(int(v.Scale))
	case amqp091.Table, []any:
		if text, err := json.Marshal(v); err == nil { // NaN has no JSON
			return string(text)
		}
	}
	return fmt.Sprint(value)
}

// Lookup reads headers as [Text]; a missing one is "".
func Lookup(headers amqp091.Table) func(key string) string {
	return func(key string) string { return Text(headers[key]) }
}
