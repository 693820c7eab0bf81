// Package link keeps one AMQP connection to any of a list of brokers.
package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v7"
	amqp091 "github.com/rabbitmq/amqp091-go"
)

// ErrClosed is the error of a link that has been closed.
var ErrClosed = errors.New("closed")

// UsualFrameSize is the broker's default.
const UsualFrameSize = 128 << 10

const closeTimeout = 2 * time.Second

// Config says where and how to connect.
type Config struct {
	// URLs are tried in turn.
	URLs []string
	AMQP amqp091.Config
	// Backoff spaces the rounds of reconnecting. Zero means from 100ms up to 5s.
	Backoff backoff.ExponentialBackOff
	// Logger hears of lost connections. Nil means slog.Default().
	Logger *slog.Logger
}

// Link is a connection that is made again whenever it is asked for and found dead.
type Link struct {
	config  Config
	name    string
	openCtx context.Context // ends at Close
	end     context.CancelFunc
	dialer  sync.WaitGroup
	alarmed atomic.Pointer[amqp091.Connection] // the connection, while an alarm blocks it
	version atomic.Pointer[version]

	mu      sync.Mutex
	conn    *amqp091.Connection
	dialed  chan struct{} // non-nil while dialing
	lastErr error
	next    int
	closed  bool
}

// New returns a link that has not connected yet. The broker lists it under name.
func New(config Config, name string) *Link {
	if config.Backoff.InitialInterval <= 0 {
		config.Backoff = backoff.ExponentialBackOff{InitialInterval: 100 * time.Millisecond, RandomizationFactor: 0.5, Multiplier: 2, MaxInterval: 5 * time.Second}
	}
	config.Backoff.Multiplier = max(config.Backoff.Multiplier, 1)
	config.Backoff.MaxInterval = max(config.Backoff.MaxInterval, config.Backoff.InitialInterval)
	if config.Logger == nil {
		config.Logger = slog.Default()
	}
	openCtx, end := context.WithCancel(context.Background())
	return &Link{config: config, name: name, openCtx: openCtx, end: end}
}

// Open returns a connected link, or why no address would do.
func Open(config Config, name string) (*Link, error) {
	if len(config.URLs) == 0 {
		return nil, errors.New("no broker URL was given")
	}
	for _, url := range config.URLs {
		if _, err := ParseURL(url); err != nil {
			return nil, err
		}
	}
	l := New(config, name)
	conn, err := l.dialEach()
	if err != nil {
		l.end()
		return nil, err
	}
	l.conn = conn
	return l, nil
}

// Conn returns a live connection, and waits for one until ctx ends.
func (l *Link) Conn(ctx context.Context) (*amqp091.Connection, error) {
	for {
		l.mu.Lock()
		conn, closed := l.conn, l.closed
		live := conn != nil && !conn.IsClosed()
		if !live && !closed && l.dialed == nil {
			l.dialed = make(chan struct{})
			l.dialer.Go(func() { l.redial(conn != nil) })
		}
		dialed := l.dialed
		l.mu.Unlock()
		switch {
		case closed:
			return nil, ErrClosed
		case live:
			return conn, nil
		}
		select {
		case <-dialed:
		case <-ctx.Done():
			l.mu.Lock()
			defer l.mu.Unlock()
			return nil, fmt.Errorf("no connection to the broker: %w", errors.Join(ctx.Err(), l.lastErr))
		}
	}
}

// Connected reports whether the connection is live. If not, it has one made in the background.
func (l *Link) Connected() bool {
	now, cancel := context.WithCancel(context.Background())
	cancel()
	_, err := l.Conn(now)
	return err == nil
}

func (l *Link) redial(lost bool) {
	logger := l.config.Logger.With("connection", l.name)
	if lost {
		logger.Warn("lost the connection to RabbitMQ; reconnecting")
	}
	pauses := l.config.Backoff
	conn, _ := backoff.Retry(l.openCtx, l.dialEach, backoff.WithBackOff(&pauses), backoff.WithMaxElapsedTime(0),
		backoff.WithNotify(func(err error, _ time.Duration) {
			logger.Error("cannot reconnect yet", "error", err)
			l.mu.Lock()
			defer l.mu.Unlock()
			l.lastErr = err
		}))
	l.mu.Lock()
	defer l.mu.Unlock()
	close(l.dialed)
	l.conn, l.dialed, l.lastErr = conn, nil, nil
}

// dialEach starts after the address used last, which is the likeliest to be down.
func (l *Link) dialEach() (*amqp091.Connection, error) {
	var errs []error
	for range l.config.URLs {
		url := strings.TrimSpace(l.config.URLs[l.next%len(l.config.URLs)])
		l.next++
		conn, err := dial(l.openCtx, url, l.config.AMQP, l.name)
		if err == nil {
			l.version.Store(new(versionOf(conn.Properties)))
			go l.followAlarms(conn, conn.NotifyBlocked(make(chan amqp091.Blocking, 1)))
			go l.explainClose(conn.NotifyClose(make(chan *amqp091.Error, 1)))
			return conn, nil
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

func (l *Link) followAlarms(conn *amqp091.Connection, alarms <-chan amqp091.Blocking) {
	defer l.alarmed.CompareAndSwap(conn, nil)
	for alarm := range alarms {
		if !alarm.Active {
			l.alarmed.Store(nil)
			continue
		}
		l.alarmed.Store(conn)
		l.config.Logger.Warn("RabbitMQ has blocked publishing; messages that need a copy stay unacknowledged until it ends", "reason", alarm.Reason)
	}
}

// explainClose names the cause when the client library hangs up on a header. It says only "invalid field".
func (l *Link) explainClose(closed <-chan *amqp091.Error) {
	if why := <-closed; why != nil && why.Code == amqp091.FrameError && strings.Contains(why.Reason, amqp091.ErrSyntax.Reason) {
		l.config.Logger.Error("a message has a header that the Go AMQP client cannot read, and stops its queue. "+
			"The usual cause is an integer past 32 bits from py-amqp (Celery, Kombu), tagged 'L', in a classic queue on RabbitMQ 3.10. "+
			"Move that message with the management UI, and send the number as a string, use a quorum queue or upgrade RabbitMQ",
			"connection", l.name, "error", why)
	}
}

// Alarmed reports that the broker is holding back this link's publishes for lack of memory or disk.
func (l *Link) Alarmed() bool { return l.alarmed.Load() != nil }

// Drop gives up on conn at once, so that the next caller gets a new one.
func (l *Link) Drop(conn *amqp091.Connection, why error) {
	l.config.Logger.Warn("dropping the connection to RabbitMQ", "connection", l.name, "reason", why)
	_ = conn.CloseDeadline(time.Now())
}

// Close ends the connection, and with it every call that waits on the broker. It takes
// at most two seconds, even if the broker has stopped reading.
func (l *Link) Close() {
	l.mu.Lock()
	conn := l.conn
	l.closed = true
	l.mu.Unlock()
	if conn != nil {
		defer time.AfterFunc(closeTimeout, l.end).Stop()
		_ = conn.Close() // only a courtesy: unsettled deliveries return either way
	}
	l.end()
	l.dialer.Wait()
}

// VHost is the virtual host of a link from [Open].
func (l *Link) VHost() string {
	uri, _ := ParseURL(l.config.URLs[0])
	return cmp.Or(l.config.AMQP.Vhost, uri.Vhost)
}

// FrameSize is the frame size that a link from [Open] agreed with the broker, at most
// [UsualFrameSize], since other clients must be able to read what we write.
func (l *Link) FrameSize() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn == nil || l.conn.Config.FrameSize <= 0 {
		return UsualFrameSize
	}
	return min(l.conn.Config.FrameSize, UsualFrameSize)
}
