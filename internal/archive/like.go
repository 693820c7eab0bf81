package archive

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// ParseLike reads text as a header value of the same AMQP type as another. Like nil, it is a string.
func ParseLike(other any, text string) (any, error) {
	switch other.(type) {
	case nil, string:
		return text, nil
	case []byte:
		return []byte(text), nil
	case bool:
		return strconv.ParseBool(text)
	case time.Time:
		return time.Parse(time.RFC3339, text)
	case amqp091.Decimal, amqp091.Table, []any:
		return nil, errors.New("a decimal, table or array cannot be given as text")
	}
	return decodeScalar(fmt.Sprintf("%T", other), text)
}
