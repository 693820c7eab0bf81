// Package management is a client of RabbitMQ's HTTP API, for one vhost.
package management

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/link"
)

const timeout = 30 * time.Second

var (
	// ErrNotFound is the answer for a missing vhost or queue, and from a server that is not the API.
	ErrNotFound = errors.New("404 Not Found")
	// ErrUnauthorized is the answer to a wrong login, and to one that lacks the tag for a call.
	ErrUnauthorized = errors.New("401 Unauthorized")
)

// Client is safe for concurrent use, and keeps no connection open.
type Client struct {
	// VHost is the one that every call is about.
	VHost string

	root           string // with no login in it
	user, password string
	http           *http.Client
}

// New returns a client of the API at managementURL. The vhost, the TLS settings and, unless
// managementURL has one, the login are those of the AMQP connection.
//
// It never quotes a URL or passes on a parser's error, as both hold the password.
func New(managementURL, brokerURL string, config amqp091.Config) (*Client, error) {
	managementURL = strings.TrimSpace(managementURL)
	u, err := url.Parse(managementURL)
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Host == "" || strings.Contains(u.Path+u.RawQuery+u.Fragment, "@") {
		return nil, errors.New("the management URL is malformed; write http://user:password@host:15672, and percent-encode any of @ : / ? # % in the login")
	}
	broker, err := link.ParseURL(brokerURL)
	if err != nil {
		return nil, err
	}
	c := &Client{
		VHost: cmp.Or(config.Vhost, broker.Vhost), user: broker.Username, password: broker.Password,
		root: u.Scheme + "://" + u.Host + strings.TrimSuffix(strings.TrimRight(u.EscapedPath(), "/"), "/api") + "/api/",
	}
	for _, login := range config.SASL {
		if plain, ok := login.(*amqp091.PlainAuth); ok {
			c.user, c.password = plain.Username, plain.Password
		}
	}
	if u.User != nil {
		c.user = u.User.Username()
		c.password, _ = u.User.Password()
	}
	secure := config.TLSClientConfig.Clone()
	if secure == nil && u.Scheme == "https" {
		if secure, err = tlsFromURL(broker); err != nil {
			return nil, err
		}
	}
	if secure != nil && !strings.EqualFold(u.Hostname(), broker.Host) {
		secure.ServerName = "" // it names the AMQP host
	}
	c.http = &http.Client{Timeout: timeout, Transport: &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true, TLSClientConfig: secure}}
	return c, nil
}

// tlsFromURL reads the files that an amqps URL names. Its CA is added to the system's,
// since the API may be behind a proxy with a public certificate.
func tlsFromURL(broker amqp091.URI) (*tls.Config, error) {
	config := &tls.Config{ServerName: broker.ServerName}
	if broker.CACertFile != "" {
		pem, err := os.ReadFile(broker.CACertFile)
		if err != nil {
			return nil, fmt.Errorf("read the broker URL's cacertfile: %w", err)
		}
		if config.RootCAs, err = x509.SystemCertPool(); err != nil {
			return nil, fmt.Errorf("load the system's certificates: %w", err)
		}
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("the broker URL's cacertfile, %q, holds no PEM certificate", broker.CACertFile)
		}
	}
	if broker.CertFile != "" && broker.KeyFile != "" {
		certificate, err := tls.LoadX509KeyPair(broker.CertFile, broker.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("read the broker URL's certfile and keyfile: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}

// call requests kind/vhost+rest. Body and into are JSON, and either may be nil.
func (c *Client) call(ctx context.Context, method, kind, rest string, body, into any) error {
	var payload bytes.Buffer
	if body != nil {
		if err := json.NewEncoder(&payload).Encode(body); err != nil {
			return err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, c.root+kind+"/"+url.PathEscape(c.VHost)+rest, &payload)
	if err != nil {
		return fmt.Errorf("management API: %w", err)
	}
	request.SetBasicAuth(c.user, c.password)
	request.Header.Set("Content-Type", "application/json")
	response, err := c.http.Do(request)
	if err != nil {
		return fmt.Errorf("management API: %w", err)
	}
	defer response.Body.Close()
	switch status := response.StatusCode; {
	case status == http.StatusNotFound:
		err = ErrNotFound
	case status == http.StatusUnauthorized:
		err = ErrUnauthorized
	case status >= http.StatusMultipleChoices:
		var refusal struct{ Reason string }
		_ = json.NewDecoder(response.Body).Decode(&refusal)
		err = errors.New(strings.TrimSpace(response.Status + " " + refusal.Reason))
	case into != nil:
		err = json.NewDecoder(response.Body).Decode(into)
	}
	if err != nil {
		return fmt.Errorf("management API: %s as %q: %w", request.URL, c.user, err)
	}
	return nil
}
