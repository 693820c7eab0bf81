package testenv

import (
	"os/exec"
	"syscall"
)

// dieWithParent covers a panic, a timeout or a kill of the test binary, when no cleanup runs.
func dieWithParent(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
