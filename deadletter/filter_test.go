package deadletter

import (
	"testing"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
)

func TestABlankFilterMatchesNothing(t *testing.T) {
	m := Decode(amqp091.Delivery{Body: []byte("a b"), Headers: amqp091.Table{"": ""}})
	for _, f := range []Filter{{Error: " "}, {Handler: " "}, {CorrelationID: " "}, {MessageID: " "}, {Body: " "}, {Headers: map[string]string{" ": ""}}} {
		assert.False(t, f.SelectsAll() || f.matches(&m), "%+v", f)
	}
}
