package console_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter/console"
)

func TestServeRefusesABadConfigBeforeItListens(t *testing.T) {
	t.Parallel()
	serve := func(config console.ServeConfig) error {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		return console.Serve(ctx, http.NotFoundHandler(), config)
	}
	// The port is taken, so even a broken check could not open it to other machines.
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	for _, host := range []string{"", "0.0.0.0", "[::]"} {
		addr := fmt.Sprintf("%s:%d", host, taken.Addr().(*net.TCPAddr).Port)
		assert.ErrorIs(t, serve(console.ServeConfig{Addr: addr}), console.ErrNoPassword, addr)
		assert.ErrorIs(t, serve(console.ServeConfig{Addr: addr, User: "ops"}), console.ErrNoPassword, addr)
	}
	assert.ErrorContains(t, serve(console.ServeConfig{Addr: "8080"}), "give a host and a port")
	assert.ErrorContains(t, serve(console.ServeConfig{Addr: "127.0.0.1:0", User: "ops"}), "has no password")
	assert.NoError(t, serve(console.ServeConfig{Addr: "127.0.0.1:0", User: "millpond"}))
}

func TestServeAsksForItsPasswordAndEndsWithItsContext(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	urls, done := make(chan string), make(chan error)
	go func() {
		done <- console.Serve(ctx, http.NotFoundHandler(), console.ServeConfig{
			Addr: "127.0.0.1:0", Password: "sesame", OnListen: func(url string) { urls <- url },
		})
	}()
	var url string
	select {
	case url = <-urls:
	case err := <-done:
		require.NoError(t, err)
	}
	for login, want := range map[[2]string]int{
		{}:                     http.StatusUnauthorized,
		{"millpond", "wrong"}:  http.StatusUnauthorized,
		{"other", "sesame"}:    http.StatusUnauthorized,
		{"millpond", "sesame"}: http.StatusNotFound,
	} {
		request, err := http.NewRequest(http.MethodGet, url, nil)
		require.NoError(t, err)
		request.SetBasicAuth(login[0], login[1])
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		response.Body.Close()
		assert.Equal(t, want, response.StatusCode, login)
	}
	cancel()
	assert.NoError(t, <-done)
}
