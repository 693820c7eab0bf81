package chaos

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// raceFlag has a worker look for races if the test does. That costs too much for more than one run.
func raceFlag() []string {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return []string{"-race"}
	}
	return nil
}

// buildWorker returns the path of a worker binary.
func buildWorker(t *testing.T, flags ...string) string {
	t.Helper()
	binary := filepath.Join(t.TempDir(), "worker")
	args := slices.Concat([]string{"build", "-buildvcs=false", "-ldflags=-w", "-o", binary}, flags, []string{"./worker"})
	out, err := exec.CommandContext(t.Context(), "go", args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return binary
}

// worker is one process, whose reports go to the ledger.
type worker struct {
	t       *testing.T
	cmd     *exec.Cmd
	logPath string
	exited  chan struct{}
}

// startWorker returns once the worker has subscribed. `go test -artifacts` keeps its log.
func (r *run) startWorker() *worker {
	t := r.t
	settings, err := json.Marshal(r.settings)
	require.NoError(t, err)
	log, err := os.CreateTemp(t.ArtifactDir(), "worker-*.log")
	require.NoError(t, err)
	defer log.Close()

	w := &worker{t: t, cmd: exec.Command(r.binary, string(settings)), logPath: log.Name(), exited: make(chan struct{})}
	w.cmd.Env = append(os.Environ(), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	w.cmd.Stderr = log
	_, err = w.cmd.StdinPipe() // It closes if the test dies, and the worker then exits.
	require.NoError(t, err)
	stdout, err := w.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, w.cmd.Start())
	t.Cleanup(func() {
		_ = w.cmd.Process.Kill()
		<-w.exited
	})

	ready := make(chan struct{})
	go func() {
		defer close(w.exited)
		lines := bufio.NewScanner(stdout)
		if lines.Scan() && lines.Text() == Ready {
			close(ready)
		}
		for lines.Scan() {
			var call Call
			if assert.NoError(t, json.Unmarshal(lines.Bytes(), &call)) {
				r.ledger.Called(call)
			}
		}
		_ = w.cmd.Wait() // stop judges how it ended.
	}()
	select {
	case <-ready:
	case <-w.exited:
		t.Fatalf("a worker exited at start-up:\n%s", w.logTail())
	case <-time.After(patience):
		t.Fatalf("a worker did not start:\n%s", w.logTail())
	}
	return w
}

// stop fails the test if the worker had died by itself, or does not end cleanly on SIGTERM.
func (w *worker) stop(signal syscall.Signal) {
	require.NoError(w.t, w.cmd.Process.Signal(signal), "a worker died by itself:\n%s", w.logTail())
	select {
	case <-w.exited:
	case <-time.After(patience):
		w.t.Fatalf("a worker ignored %q:\n%s", signal, w.logTail())
	}
	if signal == syscall.SIGTERM {
		assert.True(w.t, w.cmd.ProcessState.Success(), "a worker ended with %s:\n%s", w.cmd.ProcessState, w.logTail())
	}
}

// freeze stops the process for as long as meanwhile runs.
func (w *worker) freeze(meanwhile func()) {
	require.NoError(w.t, w.cmd.Process.Signal(syscall.SIGSTOP))
	time.Sleep(2 * poll) // the signal takes effect a little later, on each thread
	meanwhile()
	require.NoError(w.t, w.cmd.Process.Signal(syscall.SIGCONT))
}

func (w *worker) logTail() []byte {
	log, err := os.ReadFile(w.logPath)
	require.NoError(w.t, err)
	return log[max(0, len(log)-6000):]
}
