package archive_test

import (
	"context"
	"encoding/json"
	"io"
	"math"
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/millpond-go/millpond/internal/archive"
)

// Files in this form exist, so it must always be read.
const version1 = `{"version":1,"id":"","uuid":"","queue":"","handler":"","reason":"","cause":"","retries":0,` +
	`"exchange":"shop","routing_key":"é","properties":{"delivery_mode":2,"message_id":{"base64":"/w=="},"timestamp":0},` +
	`"headers":{"base64:AA==":null,"list":[true,"a",{"bytes":"AAE="},{"decimal":"-1999e-2"},{"timestamp":"1700000000"}],` +
	`"numbers":{"table":{"big":{"int64":"9007199254740993"},"far":{"float64":"+Inf"},"small":{"uint8":"255"}}}},"body":{"base64":"AP8="}}`

var sample = amqp091.Delivery{
	Exchange: "shop", RoutingKey: "é", DeliveryMode: 2, MessageId: "\xff", Timestamp: time.Unix(0, 0), Body: []byte{0, 255},
	Headers: amqp091.Table{
		"\x00":    nil,
		"list":    []any{true, "a", []byte{0, 1}, amqp091.Decimal{Value: -1999, Scale: 2}, time.Unix(1700000000, 0)},
		"numbers": amqp091.Table{"big": int64(1<<53 + 1), "far": math.Inf(1), "small": uint8(255)},
	},
}

func read(file string) (messages []amqp091.Delivery, err error) {
	err = archive.Read(context.Background(), strings.NewReader(file), func(_ int, d amqp091.Delivery) error {
		messages = append(messages, d)
		return nil
	})
	return messages, err
}

func write(t *testing.T, d amqp091.Delivery) string {
	line, err := archive.NewLine(d)
	require.NoError(t, err)
	text, err := json.Marshal(line)
	require.NoError(t, err)
	return string(text)
}

func TestVersion1IsReadAsPeopleSaveIt(t *testing.T) {
	assert.Equal(t, version1, write(t, sample))
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(version1 + "\r\n" + version1)
	require.NoError(t, err)
	for _, file := range []string{
		version1 + "\n" + version1,
		"\uFEFF" + version1 + "\r\n\r\n \t\r\n\uFEFF" + version1 + " \r\n",
		utf16,
		strings.Repeat(strings.NewReplacer(`"version":1`, `"version":1.0`, `"delivery_mode":2`, `"delivery_mode":"2"`).Replace(version1)+"\n", 2),
		strings.Repeat(strings.Replace(version1, `"retries":0`, `"retries":0.0,"parked":"2006-01-02 15:04"`, 1)+"\n", 2),
	} {
		messages, err := read(file)
		require.NoError(t, err)
		assert.Equal(t, []amqp091.Delivery{sample, sample}, messages)
	}
}

func TestABadLineIsNamed(t *testing.T) {
	for line, want := range map[string]string{
		`{"version":1,"body":"cut`:                               "not one whole JSON object",
		`[{"version":1,"body":""}]`:                              "not one whole JSON object",
		`{"version":1,"body":""}{}`:                              "more follows",
		`{"version":3,"body":"","new":1}`:                        "version 3 is newer",
		`{"version":1.5,"body":""}`:                              "version, delivery_mode, priority and timestamp must be whole numbers",
		`{"body":""}`:                                            `no "version"`,
		`{"version":1}`:                                          `no "body"`,
		`{"version":1,"body":{"id":1}}`:                          "a body, route or property must be a string",
		`{"version":1,"body":"","header":{}}`:                    `json: unknown field "header"`,
		`{"version":1,"body":"","headers":{"n":5}}`:              `header "n": a number or table needs its type`,
		`{"version":1,"body":"","headers":{"n":{"int8":"128"}}}`: `header "n": "128" does not fit type int8`,
		"{\"version\":1,\"body\":\"caf\xe9\"}":                   "not UTF-8",
	} {
		_, err := read(version1 + "\n\n" + line)
		assert.ErrorContains(t, err, "line 3: "+want)
	}
}

// endless is one line that never ends.
type endless struct{ read int }

func (e *endless) Read(p []byte) (int, error) {
	clear(p)
	e.read += len(p)
	return len(p), nil
}

func TestAnOverLongLineIsRefusedAtTheLimit(t *testing.T) {
	var line endless
	err := archive.Read(t.Context(), io.MultiReader(strings.NewReader("\n"), &line), nil)
	assert.ErrorContains(t, err, "line 2: longer than 256 MiB")
	assert.Less(t, line.read, 257<<20)
}

func TestALineLongerThanTheBufferComesWhole(t *testing.T) {
	body := strings.Repeat("0123456789é", 100_000)
	messages, err := read(strings.Repeat(`{"version":1,"body":"`+body+`"}`+"\n", 2))
	require.NoError(t, err)
	require.Len(t, messages, 2)
	assert.True(t, string(messages[0].Body) == body && string(messages[1].Body) == body)
}

func TestReadingEndsWithItsContextInTheMiddleOfALine(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	file, pipe := io.Pipe()
	defer pipe.Close()
	go func() {
		_, _ = io.WriteString(pipe, `{"version":1,"body":"`)
		cancel()
	}()
	assert.ErrorIs(t, archive.Read(ctx, file, nil), context.Canceled)
}

func FuzzRead(f *testing.F) {
	f.Add(version1)
	f.Add("\uFEFF{\"version\":1,\"body\":\"\",\"headers\":{\"n\":{\"float32\":\"NaN\"}}}\r\n")
	f.Fuzz(func(t *testing.T, file string) {
		messages, _ := read(file)
		for _, d := range messages {
			line := write(t, d)
			again, err := read(line)
			require.NoError(t, err)
			require.Equal(t, line, write(t, again[0]))
		}
	})
}
