package testenv

import (
	"cmp"
	"context"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

var defaultPorts = map[string]string{
	"amqp": "5672", "amqps": "5671", "redis": "6379", "rediss": "6379", "postgres": "5432", "postgresql": "5432",
}

// Proxy is a loopback TCP proxy that breaks on demand. It is safe for concurrent use.
type Proxy struct {
	url, target string
	running     sync.WaitGroup

	mu       sync.Mutex
	links    map[net.Conn]context.CancelFunc // by client
	stall    chan struct{}                   // nil while bytes flow; closed by Restore
	refusing bool
}

// NewProxy starts a proxy to the server at an AMQP, Redis or Postgres URL.
func NewProxy(t testing.TB, url string) *Proxy {
	t.Helper()
	u := parseURL(t, url)
	target := net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), defaultPorts[u.Scheme]))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	u.Host = listener.Addr().String()

	p := &Proxy{url: u.String(), target: target, links: map[net.Conn]context.CancelFunc{}}
	p.running.Go(func() { p.accept(listener) })
	t.Cleanup(func() {
		p.Refuse()
		p.Cut()
		_ = listener.Close()
		p.running.Wait()
	})
	return p
}

// URL returns the server's URL with the proxy's address in it.
func (p *Proxy) URL() string { return p.url }

// Cut drops the current connections. New ones are still accepted.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for client, cancel := range p.links {
		_ = client.Close()
		cancel()
	}
	clear(p.links)
}

// Stall holds back everything in both directions, closes included, on current and new connections.
func (p *Proxy) Stall() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stall == nil {
		p.stall = make(chan struct{})
	}
}

// Refuse closes new connections as they arrive. Current ones go on: follow it with Cut for an outage.
func (p *Proxy) Refuse() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = true
}

// Restore undoes Stall and Refuse. What was held back is delivered.
func (p *Proxy) Restore() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = false
	if p.stall != nil {
		close(p.stall)
		p.stall = nil
	}
}

// Open returns the number of live connections.
func (p *Proxy) Open() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.links)
}

func (p *Proxy) accept(listener net.Listener) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		p.running.Go(func() { p.serve(client) })
	}
}

func (p *Proxy) serve(client net.Conn) {
	defer client.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if !p.admit(client, cancel) {
		return
	}
	defer p.forget(client)

	server, err := new(net.Dialer).DialContext(ctx, "tcp", p.target)
	if err != nil {
		return
	}
	defer server.Close()
	p.running.Go(func() { p.forward(ctx, server, client); cancel() })
	p.running.Go(func() { p.forward(ctx, client, server); cancel() })
	<-ctx.Done()
}

func (p *Proxy) admit(client net.Conn, cancel context.CancelFunc) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.refusing {
		p.links[client] = cancel
	}
	return !p.refusing
}

func (p *Proxy) forget(client net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.links, client)
}

func (p *Proxy) forward(ctx context.Context, to, from net.Conn) {
	buf := make([]byte, 32<<10)
	for {
		n, readErr := from.Read(buf)
		if !p.awaitFlow(ctx) {
			return
		}
		if _, err := to.Write(buf[:n]); err != nil || readErr != nil {
			return
		}
	}
}

// awaitFlow waits out a stall, and reports whether the connection is still up.
func (p *Proxy) awaitFlow(ctx context.Context) bool {
	p.mu.Lock()
	stall := p.stall
	p.mu.Unlock()
	if stall != nil {
		select {
		case <-stall:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
