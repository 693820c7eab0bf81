package examples

import (
	"bytes"
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testpond"
)

var binDir string

func TestMain(m *testing.M) {
	var err error
	if binDir, err = os.MkdirTemp("", "millpond-examples-"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(binDir)
	m.Run()
}

var build = sync.OnceValues(func() ([]byte, error) {
	return exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", binDir, "./...").CombinedOutput()
})

// program is an example that runs as a process of its own.
type program struct {
	t      *testing.T
	cmd    *exec.Cmd
	exited chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// line is one line of an example's log.
type line struct {
	Time                              time.Time
	Level, Msg, Item, Handler, Reason string
	Retry, Priority                   int
}

// start gives the program no environment but env.
func start(t *testing.T, env []string, name string, args ...string) *program {
	t.Helper()
	out, err := build()
	require.NoError(t, err, "%s", out)
	p := &program{t: t, cmd: exec.Command(filepath.Join(binDir, name), args...), exited: make(chan struct{})}
	p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = append([]string{}, env...), p, p
	require.NoError(t, p.cmd.Start())
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait() // awaitExit reads how it ended.
	}()
	t.Cleanup(func() {
		p.kill()
		if t.Failed() {
			t.Logf("%s wrote:\n%s", name, p.text())
		}
	})
	return p
}

func (p *program) Write(data []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(data)
}

func (p *program) text() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

func (p *program) kill() {
	_ = p.cmd.Process.Kill() // It may have ended already.
	<-p.exited
}

func (p *program) awaitExit() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(testpond.Patience):
		p.t.Fatal("the program did not end")
	}
	return p.cmd.ProcessState.ExitCode()
}

// interrupt ends the program as Ctrl-C does, which must be a clean exit.
func (p *program) interrupt() {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(os.Interrupt))
	require.Zero(p.t, p.awaitExit())
}

func (p *program) where(keep func(line) bool) []line {
	var lines []line
	for text := range bytes.Lines([]byte(p.text())) {
		var l line
		if json.Unmarshal(text, &l) == nil && keep(l) {
			lines = append(lines, l)
		}
	}
	return lines
}

// logged returns the lines with that message, about any of the items if some are given.
func (p *program) logged(msg string, items ...string) []line {
	return p.where(func(l line) bool { return l.Msg == msg && (len(items) == 0 || slices.Contains(items, l.Item)) })
}

func (p *program) await(n int, msg string, items ...string) []line {
	p.t.Helper()
	require.Eventually(p.t, func() bool { return len(p.logged(msg, items...)) >= n }, testpond.Patience, 5*testpond.Tick,
		"%d lines of %q %q", n, msg, items)
	return p.logged(msg, items...)
}

func items(lines []line) (items []string) {
	for _, l := range lines {
		items = append(items, l.Item)
	}
	return items
}

// assertSchedule checks for a first call and one retry for each gap, none of them early.
func assertSchedule(t *testing.T, calls []line, unit time.Duration, gaps ...time.Duration) {
	t.Helper()
	require.Len(t, calls, len(gaps)+1)
	for i, call := range calls {
		assert.Equal(t, i, call.Retry, call.Item)
		if i > 0 {
			assert.GreaterOrEqual(t, call.Time.Sub(calls[i-1].Time), gaps[i-1]*unit, "%s, retry %d", call.Item, i)
		}
	}
}
