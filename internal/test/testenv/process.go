package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// Read before any test can change directory.
var packageDir, _ = os.Getwd()

// launchCommand returns a call of scripts/launch, which becomes the server itself.
func launchCommand(t testing.TB, kind, dir string, args []string) *exec.Cmd {
	t.Helper()
	for root := packageDir; ; root = filepath.Dir(root) {
		script := filepath.Join(root, "scripts", "launch")
		if _, err := os.Stat(script); err == nil {
			cmd := exec.Command(script, slices.Concat([]string{kind, dir}, args)...)
			dieWithParent(cmd)
			return cmd
		}
		require.NotEqual(t, root, filepath.Dir(root), "no scripts/launch above %s", packageDir)
	}
}

type process struct {
	cmd  *exec.Cmd
	done chan struct{}
}

func startProcess(cmd *exec.Cmd) (*process, error) {
	p := &process{cmd: cmd, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		defer close(p.done)
		// The parent whose death kills the child is a thread, so this one must last.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		started <- cmd.Start()
		_ = cmd.Wait() // The server's log says why it ended.
	}()
	return p, <-started
}

func (p *process) exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *process) stop(signal os.Signal) {
	if !p.exited() && p.cmd.Process != nil {
		_ = p.cmd.Process.Signal(signal) // It can only fail if the process has just ended.
	}
	<-p.done
}
