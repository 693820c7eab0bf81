package testenv

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const startTimeout = 3 * time.Minute

var (
	readyLine = regexp.MustCompile(`(?i)epmd running|startup complete|ready to accept connections|sentinel id is`)
	errorLine = regexp.MustCompile(`.*\[error\].{0,300}`)
	// Postgres will not start until the backends of its killed predecessor have noticed and left.
	tryAgainLine = regexp.MustCompile(`shared memory block .* is still in use`)
)

// Server is a private server that a test may kill. Its methods must not be called concurrently, URL apart.
type Server struct {
	t       testing.TB
	kind    string
	dir     string
	args    []string
	url     string
	process *process // nil while it is down
}

// StartRedis starts a private Redis. The args are redis-server's, such as "--appendonly", "yes".
func StartRedis(t testing.TB, args ...string) *Server {
	t.Helper()
	allowPrivate(t, redisVar)
	port := freePort(t)
	s := newServer(t, "redis", "redis://127.0.0.1:"+port, slices.Concat([]string{port}, args))
	s.Start()
	return s
}

// StartPostgres starts a private PostgreSQL.
func StartPostgres(t testing.TB) *Server {
	t.Helper()
	allowPrivate(t, postgresVar)
	port := freePort(t)
	s := newServer(t, "postgres", "postgres://postgres@127.0.0.1:"+port+"/postgres?sslmode=disable", []string{port})
	s.Start()
	return s
}

// allowPrivate keeps a plain `go test` from installing and starting servers.
func allowPrivate(t testing.TB, variable string) {
	t.Helper()
	if !serversRequired() {
		sharedURL(t, variable)
	}
}

func newServer(t testing.TB, kind, url string, args []string) *Server {
	t.Helper()
	// Not t.TempDir, whose parent is closed to the user that Postgres may run as.
	dir, err := os.MkdirTemp("", "millpond-"+kind+"-")
	require.NoError(t, err)
	s := &Server{t: t, kind: kind, dir: dir, args: args, url: url}
	t.Cleanup(func() {
		if kind == "postgres" {
			s.stop(syscall.SIGQUIT) // As quick, and it waits for its children.
		}
		s.Kill()
		if t.Failed() {
			s.logFirstErrors()
		}
		require.NoError(t, os.RemoveAll(dir))
	})
	return s
}

// URL returns the address for clients, which restarts do not change.
func (s *Server) URL() string { return s.url }

// Kill sends the server SIGKILL and waits until it is gone. It does nothing if the server is down.
func (s *Server) Kill() { s.stop(syscall.SIGKILL) }

// Start starts the server on its old data and ports, unless it is running, and waits until it is ready.
func (s *Server) Start() {
	s.t.Helper()
	if s.process == nil || s.process.exited() {
		s.launch()
	}
	for deadline := time.Now().Add(startTimeout); ; time.Sleep(5 * pollInterval) {
		exited := s.process.exited()
		log, err := os.ReadFile(s.logPath())
		require.NoError(s.t, err)
		switch {
		case !exited && readyLine.Match(log):
			return
		case time.Now().After(deadline), exited && !tryAgainLine.Match(log):
			s.t.Fatalf("%s did not start:\n%s", s.kind, log[max(0, len(log)-4000):])
		case exited:
			s.launch()
		}
	}
}

func (s *Server) launch() {
	s.t.Helper()
	log, err := os.Create(s.logPath())
	require.NoError(s.t, err)
	defer log.Close()
	cmd := launchCommand(s.t, s.kind, s.dir, s.args)
	cmd.Stdout, cmd.Stderr = log, log
	s.process, err = startProcess(cmd)
	require.NoError(s.t, err)
}

// logFirstErrors shows a failure that began in the server. Lookups of missing queues are routine.
func (s *Server) logFirstErrors() {
	log, _ := os.ReadFile(s.logPath()) // it may never have started
	lines := slices.DeleteFunc(errorLine.FindAllString(string(log), -1), func(line string) bool {
		return strings.Contains(line, "not_found") || strings.Contains(line, "Channel error on connection")
	})
	if len(lines) > 0 {
		s.t.Logf("%s logged, since it last started:\n%s", s.kind, strings.Join(lines[:min(len(lines), 20)], "\n"))
	}
}

func (s *Server) logPath() string { return filepath.Join(s.dir, "server.log") }

func (s *Server) stop(signal syscall.Signal) {
	if s.process != nil {
		s.process.stop(signal)
		s.process = nil
	}
}
