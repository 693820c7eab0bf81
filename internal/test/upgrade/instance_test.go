package upgrade

import (
	"bytes"
	"encoding/json"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testpond"
)

// event is a line that the service prints. Its kind is an outcome's, or ready, published, call or output.
type event struct {
	Kind, UUID, Content string
	Retry               int
	Delay               time.Duration
	Time                time.Time
}

// instance is a running process of the service.
type instance struct {
	t      *testing.T
	cmd    *exec.Cmd
	stdin  io.WriteCloser
	exited chan struct{}

	mu     sync.Mutex
	events []event
}

func (d *deployment) command(r release, name string, args ...string) *exec.Cmd {
	d.t.Helper()
	bin, err := r()
	require.NoError(d.t, err)
	cmd := exec.Command(filepath.Join(bin, name), args...)
	cmd.Env = d.env
	return cmd
}

// millpond runs a release's command, which must succeed, and returns its output.
func (d *deployment) millpond(r release, args ...string) string {
	d.t.Helper()
	cmd := d.command(r, "millpond", args...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(d.t, err, "millpond %v: %s", args, &stderr)
	return string(out)
}

// launch starts a release's service. See service/main.go for its flags.
func (d *deployment) launch(r release, flags ...string) *instance {
	t := d.t
	t.Helper()
	in := &instance{t: t, cmd: d.command(r, "service", flags...), exited: make(chan struct{})}
	var log bytes.Buffer
	in.cmd.Stderr = &log
	stdout, err := in.cmd.StdoutPipe()
	require.NoError(t, err)
	in.stdin, err = in.cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, in.cmd.Start())
	go func() {
		defer close(in.exited)
		in.read(stdout)
		_ = in.cmd.Wait() // awaitExit reads how it ended.
	}()
	t.Cleanup(func() {
		if in.kill(); t.Failed() {
			t.Logf("the log of %s ends:\n%s", in.cmd, log.Bytes()[max(0, log.Len()-2000):])
		}
	})
	return in
}

// start is launch, and returns once the service has subscribed.
func (d *deployment) start(r release, flags ...string) *instance {
	d.t.Helper()
	in := d.launch(r, flags...)
	in.await("ready", 1)
	return in
}

func (in *instance) read(stdout io.Reader) {
	for lines := json.NewDecoder(stdout); ; {
		var e event
		if lines.Decode(&e) != nil {
			return
		}
		in.mu.Lock()
		in.events = append(in.events, e)
		in.mu.Unlock()
	}
}

func (in *instance) seen(kind string) []event {
	in.mu.Lock()
	defer in.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(in.events), func(e event) bool { return e.Kind != kind })
}

func (in *instance) await(kind string, n int) []event {
	in.t.Helper()
	require.Eventually(in.t, func() bool { return len(in.seen(kind)) >= n }, testpond.Patience, testpond.Tick, "%d of %q from %s", n, kind, in.cmd)
	return in.seen(kind)
}

// publish sends through the instance's own publisher, and waits for the confirms.
func (in *instance) publish(topic string, messages ...*message.Message) {
	in.t.Helper()
	before := len(in.seen("published"))
	for _, msg := range messages {
		require.NoError(in.t, json.NewEncoder(in.stdin).Encode(map[string]any{"Topic": topic, "Message": msg}))
	}
	in.await("published", before+len(messages))
}

func (in *instance) awaitExit() int {
	in.t.Helper()
	select {
	case <-in.exited:
	case <-time.After(testpond.Patience):
		in.t.Fatalf("%s did not end", in.cmd)
	}
	return in.cmd.ProcessState.ExitCode()
}

func (in *instance) stop() {
	in.t.Helper()
	require.NoError(in.t, in.stdin.Close())
	require.Zero(in.t, in.awaitExit())
}

func (in *instance) kill() {
	_ = in.cmd.Process.Kill() // It may have ended already.
	<-in.exited
}
