package wire

import (
	"fmt"
	"math"
	"strconv"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/scheduler"
)

// The client library drops its connection on a message past any of these, each time it is delivered.
const (
	maxNesting  = 32
	maxElements = 8192
	maxShort    = 255
	// Room among the top-level headers for ours and the broker's.
	spareElements = 64
	// The frame's envelope and the fixed-size properties, with room for a quorum queue's delivery count.
	frameOverhead = 100
)

// Budget is how many bytes of a frame a message's headers and properties may take.
type Budget int

// NewBudget is the budget of a new message. It leaves room for a record.
func NewBudget(frameSize int) Budget { return Budget(frameSize / 4 * 3) }

// WaitingBudget is the budget of a copy that will be dead-lettered. It leaves room for x-death.
func WaitingBudget(frameSize int) Budget { return Budget(frameSize / 8 * 7) }

// ParkedBudget is the budget of a copy that will only be read.
func ParkedBudget(frameSize int) Budget { return Budget(frameSize - frameOverhead) }

// Check says why the broker or its clients could not handle p, before that costs a connection.
// Headers over budget give an error that matches scheduler.ErrTooLarge.
func Check(p amqp091.Publishing, budget Budget) error {
	size, err := fieldSize(p.Headers, 0)
	if err != nil {
		return err
	}
	for _, property := range [...]struct{ name, value string }{
		{"content_type", p.ContentType}, {"content_encoding", p.ContentEncoding}, {"correlation_id", p.CorrelationId},
		{"reply_to", p.ReplyTo}, {"expiration", p.Expiration}, {"message_id", p.MessageId},
		{"type", p.Type}, {"user_id", p.UserId}, {"app_id", p.AppId},
	} {
		if len(property.value) > maxShort {
			return fmt.Errorf("property %s is %d bytes long; the limit is %d", property.name, len(property.value), maxShort)
		}
		size += len(property.value)
	}
	if size > int(budget) {
		return fmt.Errorf("%w: with the properties they take %d bytes, and the limit is %d", scheduler.ErrTooLarge, size, budget)
	}
	if len(p.Headers) > maxElements-spareElements {
		return fmt.Errorf("%w: there are %d, and the limit is %d", scheduler.ErrTooLarge, len(p.Headers), maxElements-spareElements)
	}
	for _, key := range [...]string{"CC", "BCC"} {
		if value, ok := p.Headers[key]; ok {
			if _, isList := value.([]any); !isList {
				return fmt.Errorf("header %s is reserved by the broker for a list of routing keys; use another name", key)
			}
		}
	}
	if p.Expiration != "" {
		if _, err := strconv.ParseUint(p.Expiration, 10, 64); err != nil {
			return fmt.Errorf("property expiration is %q; use a whole number of milliseconds", p.Expiration)
		}
	}
	return nil
}

var errTooDeep = fmt.Errorf("nested more than %d deep", maxNesting)

// fieldSize is the encoded size of a value, with its type byte.
func fieldSize(value any, depth int) (int, error) {
	const container = 1 + 4
	switch v := value.(type) {
	case string:
		return container + len(v), nil
	case []byte:
		return container + len(v), nil
	case nil:
		return 1, nil
	case bool, int8, uint8:
		return 2, nil
	case int16, uint16:
		return 3, nil
	case int:
		if v < math.MinInt32 || v > math.MaxInt32 {
			return 0, fmt.Errorf("the int %d would be cut to 32 bits; use an int64", v)
		}
		return 5, nil
	case int32, uint32, float32:
		return 5, nil
	case amqp091.Decimal:
		return 6, nil
	case int64, float64, time.Time:
		return 9, nil
	case []any:
		size, err := container, checkContainer(len(v), depth)
		for i := 0; i < len(v) && err == nil; i++ {
			var n int
			n, err = fieldSize(v[i], depth+1)
			size += n
		}
		return size, err
	case amqp091.Table:
		if err := checkContainer(len(v), depth); err != nil {
			return 0, err
		}
		size := container
		for key, element := range v {
			n, err := fieldSize(element, depth+1)
			if len(key) > maxShort {
				err = fmt.Errorf("a name of %d bytes; the limit is %d", len(key), maxShort)
			}
			if err != nil && depth == 0 {
				return 0, fmt.Errorf("header %.40q: %w", key, err)
			} else if err != nil {
				return 0, err
			}
			size += 1 + len(key) + n
		}
		return size, nil
	}
	return 0, fmt.Errorf("AMQP has no type for a %T", value)
}

func checkContainer(elements, depth int) error {
	switch {
	case depth > maxNesting:
		return errTooDeep
	case elements > maxElements:
		return fmt.Errorf("%w: a table or array has %d elements, and the limit is %d", scheduler.ErrTooLarge, elements, maxElements)
	}
	return nil
}
