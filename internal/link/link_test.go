package link_test

import (
	"bytes"
	"context"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

// edited is a connection whose incoming bytes are changed on the way, with no change of length.
type edited struct {
	net.Conn
	edit func([]byte) []byte
}

func (e edited) Read(p []byte) (int, error) {
	n, err := e.Conn.Read(p)
	return copy(p, e.edit(p[:n])), err
}

func editing(url string, edit func([]byte) []byte) link.Config {
	return link.Config{URLs: []string{url}, Logger: slog.New(slog.DiscardHandler), AMQP: amqp091.Config{
		Dial: func(network, address string) (net.Conn, error) {
			conn, err := net.Dial(network, address)
			return edited{conn, edit}, err
		},
	}}
}

// claiming makes the broker's greeting give another version.
func claiming(version string, p []byte) []byte {
	const field = "\x07versionS\x00\x00\x00"
	if at := bytes.Index(p, []byte(field)); at >= 0 {
		value := p[at+len(field)+1:][:p[at+len(field)]]
		copy(value, version+strings.Repeat("0", len(value)))
	}
	return p
}

func TestAnOldBrokerIsRefused(t *testing.T) {
	t.Parallel()
	_, err := link.Open(editing(testenv.AMQPURL(t), func(p []byte) []byte { return claiming("3.9.", p) }), "test")
	assert.ErrorContains(t, err, "the broker is RabbitMQ 3.9.0")
}

func TestLavinMQIsRefused(t *testing.T) {
	t.Parallel()
	// The next field's name takes up the byte that the shorter product leaves.
	_, err := link.Open(editing(testenv.AMQPURL(t), func(p []byte) []byte {
		return bytes.Replace(p, []byte("\x08RabbitMQ\x07version"), []byte("\x07LavinMQ\x08version_"), 1)
	}), "test")
	assert.ErrorContains(t, err, "the broker is LavinMQ")
}

func TestTheVersionIsReadOnEachConnection(t *testing.T) {
	t.Parallel()
	var version atomic.Value
	l := link.New(editing(testenv.AMQPURL(t), func(p []byte) []byte { return claiming(version.Load().(string), p) }), "test")
	current := func() [2]int {
		major, minor := l.Version()
		return [2]int{major, minor}
	}
	assert.Zero(t, current())
	for text, want := range map[string][2]int{"3.13.": {3, 13}, "4.3.": {4, 3}} {
		version.Store(text)
		conn, err := l.Conn(t.Context())
		require.NoError(t, err)
		require.NoError(t, conn.Close())
		assert.Equal(t, want, current())
	}
	last := current()
	l.Close()
	assert.Equal(t, last, current())
}

type lines chan string

func (l lines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestAHeaderThatCannotBeReadIsNamedInTheLog(t *testing.T) {
	t.Parallel()
	config := editing(testenv.AMQPURL(t), func(p []byte) []byte { return bytes.ReplaceAll(p, []byte("\x05hugerl"), []byte("\x05hugerL")) })
	log := make(lines, 10)
	config.Logger = slog.New(slog.NewTextHandler(log, nil))
	l, err := link.Open(config, "test")
	require.NoError(t, err)
	defer l.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 45*time.Second)
	defer cancel()
	conn, err := l.Conn(ctx)
	require.NoError(t, err)
	ch, err := conn.Channel()
	require.NoError(t, err)
	q, err := ch.QueueDeclare("", false, false, true, false, nil)
	require.NoError(t, err)
	_, err = ch.Consume(q.Name, "", false, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, ch.Publish("", q.Name, false, false, amqp091.Publishing{Headers: amqp091.Table{"huger": int64(1) << 40}}))
	select {
	case line := <-log:
		assert.Contains(t, line, "py-amqp")
	case <-ctx.Done():
		t.Fatal("nothing was logged")
	}
}
