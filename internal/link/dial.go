package link

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

const defaultDialTimeout = 10 * time.Second

// ParseURL never quotes the URL or passes on the library's error, as both hold the password.
func ParseURL(url string) (amqp091.URI, error) {
	url = strings.TrimSpace(url)
	const encodingHint = "percent-encode any of @ : / ? # % or space in the user name, password or vhost"
	scheme, rest, _ := strings.Cut(url, "://")
	if !strings.EqualFold(scheme, "amqp") && !strings.EqualFold(scheme, "amqps") {
		return amqp091.URI{}, errors.New("the broker URL must start with amqp:// or amqps://, as in amqp://user:password@host:5672/vhost")
	}
	// After a bare / ? or # the rest of a password would be taken for a host or vhost, and shown.
	if end := strings.IndexAny(rest, "/?#"); end >= 0 && strings.Contains(rest[end:], "@") {
		return amqp091.URI{}, errors.New("the broker URL has an @ after its host; " + encodingHint)
	}
	uri, err := amqp091.ParseURI(url)
	if err != nil {
		return amqp091.URI{}, errors.New("the broker URL is malformed; check its port and options, and " + encodingHint)
	}
	return uri, nil
}

// SameBroker reports whether two URLs have one host and port, whatever their vhosts and logins.
func SameBroker(a, b string) bool {
	first, firstErr := ParseURL(a)
	second, secondErr := ParseURL(b)
	return firstErr == nil && secondErr == nil && strings.EqualFold(first.Host, second.Host) && first.Port == second.Port
}

// dial connects once. The connection lasts no longer than ctx.
func dial(ctx context.Context, url string, config amqp091.Config, name string) (*amqp091.Connection, error) {
	uri, err := ParseURL(url)
	if err != nil {
		return nil, err
	}
	// The library writes to these, and its own recovery acks the wrong messages.
	config.TLSClientConfig, config.Recovery = config.TLSClientConfig.Clone(), nil
	config.SASL = cloneLogins(config.SASL)
	properties := amqp091.NewConnectionProperties()
	properties.SetClientConnectionName("millpond " + name)
	maps.Copy(properties, config.Properties)
	config.Properties = properties

	timeout := cmp.Or(time.Duration(uri.ConnectionTimeout)*time.Millisecond, defaultDialTimeout)
	connect := config.Dial
	if connect == nil {
		connect = func(network, address string) (net.Conn, error) {
			return (&net.Dialer{Timeout: timeout}).DialContext(ctx, network, address)
		}
	}
	config.Dial = func(network, address string) (net.Conn, error) {
		conn, err := connect(network, address)
		if err != nil {
			return nil, err
		}
		_ = conn.SetDeadline(time.Now().Add(timeout)) // for the handshake, which clears it
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		return &socket{Conn: conn, reader: bufio.NewReaderSize(conn, chunkSize), onClose: stop}, nil
	}

	conn, err := amqp091.DialConfig(url, config)
	if err == nil {
		if err = checkServer(conn.Properties); err != nil {
			_ = conn.CloseDeadline(time.Now().Add(closeTimeout))
		}
	}
	if err != nil {
		address := net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port))
		return nil, fmt.Errorf("connect to RabbitMQ at %s, vhost %q, as %q: %w", address, cmp.Or(config.Vhost, uri.Vhost), uri.Username, err)
	}
	return conn, nil
}

// cloneLogins keeps the passwords for the next dial: the library blanks those it is given.
func cloneLogins(logins []amqp091.Authentication) []amqp091.Authentication {
	logins = slices.Clone(logins)
	for i, login := range logins {
		switch login := login.(type) {
		case *amqp091.PlainAuth:
			logins[i] = new(*login)
		case *amqp091.AMQPlainAuth:
			logins[i] = new(*login)
		}
	}
	return logins
}
