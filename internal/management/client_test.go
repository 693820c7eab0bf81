package management_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"log"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestTheCertificatesOfAnAMQPSURLReachTheAPI(t *testing.T) {
	t.Parallel()
	api, err := url.Parse(testenv.ManagementURL(t))
	require.NoError(t, err)
	front := httptest.NewUnstartedServer(httputil.NewSingleHostReverseProxy(api))
	front.TLS = &tls.Config{ClientAuth: tls.RequireAnyClientCert}
	front.Config.ErrorLog = log.New(io.Discard, "", 0)
	front.StartTLS()
	defer front.Close()

	save := func(kind string, der []byte) string {
		path := filepath.Join(t.TempDir(), "file.pem")
		require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(front.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	certificate, key := save("CERTIFICATE", front.Certificate().Raw), save("PRIVATE KEY", keyDER)
	broker, err := url.Parse(testenv.AMQPURL(t))
	require.NoError(t, err)
	list := func(options url.Values) error {
		broker.Scheme, broker.RawQuery = "amqps", options.Encode()
		client, err := management.New(front.URL, broker.String(), amqp091.Config{})
		if err == nil {
			_, err = client.Queues(t.Context())
		}
		return err
	}

	assert.ErrorContains(t, list(nil), "unknown authority")
	assert.Error(t, list(url.Values{"cacertfile": {certificate}}))
	assert.ErrorContains(t, list(url.Values{"cacertfile": {key}}), "holds no PEM certificate")
	assert.NoError(t, list(url.Values{"cacertfile": {certificate}, "certfile": {certificate}, "keyfile": {key}}))
}

func TestARawHashInThePasswordGetsItsHint(t *testing.T) {
	for _, urls := range [][2]string{
		{"http://localhost:15672", "amqp://user:hunter2#x@localhost"},
		{"http://localhost:15672", "amqp://user:123#hunter2@localhost"},
		{"http://user:123#hunter2@localhost:15672", "amqp://localhost"},
	} {
		_, err := management.New(urls[0], urls[1], amqp091.Config{})
		require.ErrorContains(t, err, "percent-encode")
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
