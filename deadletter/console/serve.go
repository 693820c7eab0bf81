package console

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"
)

const (
	defaultAddr = "127.0.0.1:8672"
	defaultUser = "millpond"
)

// ErrNoPassword is the refusal of [Serve] to let other machines in unasked.
var ErrNoPassword = errors.New("other machines could read and purge messages; set a password, or listen on 127.0.0.1")

// ServeConfig sets up [Serve]. Its zero value serves this machine alone.
type ServeConfig struct {
	// Addr is the host and port to listen on. Empty means 127.0.0.1:8672.
	Addr string
	// Password, if set, is asked for by HTTP basic authentication. An Addr off loopback needs one.
	Password string
	// User goes with Password. Empty means "millpond".
	User string
	// OnListen, if set, is given the console's URL once it can be opened.
	OnListen func(url string)
}

// Serve serves handler over plain HTTP until ctx ends, and then returns nil.
func Serve(ctx context.Context, handler http.Handler, config ServeConfig) error {
	config.Addr, config.User = cmp.Or(config.Addr, defaultAddr), cmp.Or(config.User, defaultUser)
	// Resolved once, so that the address checked is the address bound.
	addr, err := net.ResolveTCPAddr("tcp", config.Addr)
	if err != nil {
		return fmt.Errorf("console: %w; give a host and a port, as in %s", err, defaultAddr)
	}
	switch {
	case config.Password != "":
		handler = authenticate(handler, config.User, config.Password)
	case !addr.IP.IsLoopback():
		return fmt.Errorf("console: %q is not a loopback address: %w", config.Addr, ErrNoPassword)
	case config.User != defaultUser:
		return fmt.Errorf("console: user %q has no password; set one, or leave the user out", config.User)
	}
	listener, err := net.ListenTCP("tcp", addr)
	if err != nil {
		return fmt.Errorf("console: %w", err)
	}
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if config.OnListen != nil {
		config.OnListen("http://" + listener.Addr().String() + "/")
	}
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("console: %w", err)
	}
	return nil
}

func authenticate(next http.Handler, user, password string) http.Handler {
	want := sha256.Sum256([]byte(user + ":" + password))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		if got := sha256.Sum256([]byte(user + ":" + password)); subtle.ConstantTimeCompare(got[:], want[:]) != 1 {
			w.Header().Set("WWW-Authenticate", `Basic realm="Millpond", charset="UTF-8"`)
			http.Error(w, "A user name and password are needed.", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}
