package wire_test

import (
	"math"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"

	"github.com/millpond-go/millpond/internal/wire"
)

func TestEachHeaderTypeHasItsText(t *testing.T) {
	for want, value := range map[string]any{
		"":                     nil,
		"\x00\xff":             []byte{0, 0xff},
		"true":                 true,
		"9007199254740993":     int64(9007199254740993),
		"-0.050":               amqp091.Decimal{Scale: 3, Value: -50},
		"2023-11-14T22:13:20Z": time.Unix(1700000000, 0).In(time.FixedZone("", 3600)),
		`{"a":[1,"b",null]}`:   amqp091.Table{"a": []any{int32(1), "b", nil}},
		"[NaN]":                []any{math.NaN()},
	} {
		assert.Equal(t, want, wire.Text(value))
	}
}
