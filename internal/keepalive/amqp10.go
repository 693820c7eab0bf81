package keepalive

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

const (
	heartbeatInterval = 2 * time.Second // under any timeout that a broker is likely to have
	closeTimeout      = time.Second
)

// amqp10Conn is an AMQP 1.0 connection with one session. It never grants credit.
type amqp10Conn struct {
	socket net.Conn
	open   context.Context
	hangUp context.CancelFunc
}

func dialAMQP10(ctx context.Context, config link.Config) (*amqp10Conn, error) {
	var errs []error
	for i, address := range config.URLs {
		deadline, _ := ctx.Deadline() // a node that never answers must leave time for the others
		share, cancel := context.WithTimeout(ctx, time.Until(deadline)/time.Duration(len(config.URLs)-i))
		conn, err := dialNode(share, address, config.AMQP)
		cancel()
		if err == nil {
			return conn, nil
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

func dialNode(ctx context.Context, address string, config amqp091.Config) (*amqp10Conn, error) {
	uri, err := link.ParseURL(address)
	if err != nil {
		return nil, err
	}
	socket, err := openSocket(ctx, uri, config)
	if err != nil {
		return nil, err
	}
	c := &amqp10Conn{socket: socket}
	c.open, c.hangUp = context.WithCancel(context.Background())
	context.AfterFunc(c.open, func() { _ = socket.Close() })
	defer context.AfterFunc(ctx, c.hangUp)()
	if err = c.logIn(logins(uri, config)); err == nil {
		err = c.begin(cmp.Or(config.Vhost, uri.Vhost))
	}
	if err != nil {
		c.hangUp()
		return nil, cmp.Or(ctx.Err(), err)
	}
	go c.sendHeartbeats()
	return c, nil
}

func (c *amqp10Conn) logIn(logins []amqp091.Authentication) error {
	if err := c.exchangeHeaders(saslHeader); err != nil {
		return err
	}
	offered, err := readUntil(c.socket, saslMechanisms)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(logins, func(login amqp091.Authentication) bool {
		name := login.Mechanism() // after its length, or PLAIN would be found in AMQPLAIN
		return bytes.Contains(offered, append([]byte{byte(len(name))}, name...))
	})
	if i < 0 {
		return amqp091.ErrSASL
	}
	outcome, err := c.call(saslOutcome, frame(saslInit, sized(symbol32, logins[i].Mechanism()), sized(binary32, logins[i].Response())))
	if err == nil && !bytes.Contains(outcome, ubyteZero) {
		return amqp091.ErrCredentials
	}
	return err
}

func (c *amqp10Conn) begin(vhost string) error {
	if err := c.exchangeHeaders(amqpHeader); err != nil {
		return err
	}
	if _, err := c.call(openFrame, frame(openFrame, sized(string32, "millpond keep-alive"), sized(string32, "vhost:"+vhost))); err != nil {
		return fmt.Errorf("open vhost %q: %v", vhost, err) //nolint:errorlint // it is no queue that is missing or forbidden
	}
	_, err := c.call(beginFrame, frame(beginFrame, null, uintZero, uintZero, uintZero))
	return err
}

// attachAndDetach is a queue's consumer for a moment.
func (c *amqp10Conn) attachAndDetach(ctx context.Context, queue string) error {
	defer context.AfterFunc(ctx, c.hangUp)()
	address := "/queues/" + strings.ReplaceAll(url.QueryEscape(queue), "+", "%20")
	name, handle, receiver := sized(string32, "keep-alive"), uintZero, boolTrue
	_, err := c.call(detachFrame,
		frame(attachFrame, name, handle, receiver, null, null, composite(source, sized(string32, address))),
		frame(detachFrame, handle, boolTrue))
	if err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	return nil
}

func (c *amqp10Conn) exchangeHeaders(header string) error {
	if _, err := c.socket.Write([]byte(header)); err != nil {
		return err
	}
	return expectHeader(c.socket, header)
}

func (c *amqp10Conn) call(reply descriptor, frames ...[]byte) ([]byte, error) {
	if _, err := c.socket.Write(slices.Concat(frames...)); err != nil {
		return nil, err
	}
	return readUntil(c.socket, reply)
}

// sendHeartbeats also finds out that the broker has gone.
func (c *amqp10Conn) sendHeartbeats() {
	defer c.hangUp()
	for {
		select {
		case <-c.open.Done():
			return
		case <-time.After(heartbeatInterval):
			if _, err := c.socket.Write(emptyFrame()); err != nil {
				return
			}
		}
	}
}

func (c *amqp10Conn) isClosed() bool { return c.open.Err() != nil }

// close says goodbye, or the broker would log a warning.
func (c *amqp10Conn) close() {
	defer c.hangUp()
	defer time.AfterFunc(closeTimeout, c.hangUp).Stop()
	_, _ = c.call(closeFrame, frame(closeFrame))
}
