package keepalive

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// openSocket reads the URL and the config as the AMQP 0-9-1 client does, which has accepted them.
func openSocket(ctx context.Context, uri amqp091.URI, config amqp091.Config) (socket net.Conn, err error) {
	secure := config.TLSClientConfig.Clone()
	if uri.Scheme == "amqps" && secure == nil {
		if secure, err = tlsFromURL(uri); err != nil {
			return nil, err
		}
	}
	address := net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port))
	if config.Dial != nil {
		socket, err = config.Dial("tcp", address)
	} else {
		socket, err = new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	if err != nil {
		return nil, err
	}
	_ = socket.SetDeadline(time.Time{}) // amqp091.DefaultDial leaves one for the handshake to clear
	if uri.Scheme != "amqps" {
		return socket, nil
	}
	secure.ServerName = cmp.Or(secure.ServerName, uri.Host)
	return tls.Client(socket, secure), nil
}

// tlsFromURL trusts the URL's CA alone, if it names one.
func tlsFromURL(uri amqp091.URI) (*tls.Config, error) {
	config := &tls.Config{ServerName: uri.ServerName}
	if uri.CACertFile != "" {
		pem, err := os.ReadFile(uri.CACertFile)
		if err != nil {
			return nil, err
		}
		config.RootCAs = x509.NewCertPool()
		config.RootCAs.AppendCertsFromPEM(pem)
	}
	if uri.CertFile != "" && uri.KeyFile != "" {
		certificate, err := tls.LoadX509KeyPair(uri.CertFile, uri.KeyFile)
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}

// logins are the ways to log in, the preferred one first.
func logins(uri amqp091.URI, config amqp091.Config) (found []amqp091.Authentication) {
	if config.SASL != nil {
		return config.SASL
	}
	known := map[string]amqp091.Authentication{"PLAIN": uri.PlainAuth(), "AMQPLAIN": uri.AMQPlainAuth(), "EXTERNAL": &amqp091.ExternalAuth{}}
	if uri.AuthMechanism == nil {
		uri.AuthMechanism = []string{"PLAIN"}
	}
	for _, name := range uri.AuthMechanism {
		if login := known[strings.ToUpper(name)]; login != nil {
			found = append(found, login)
		}
	}
	return found
}
