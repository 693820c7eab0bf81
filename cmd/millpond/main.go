// Command millpond shows where a service's messages are, works on its dead letters, and
// declares or exports its queues. docs/operating.md is its manual.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/topology"
)

const (
	exitFailed      = 1
	exitUsage       = 2
	exitPartial     = 3
	exitNotFound    = 4
	exitInterrupted = 130
)

// usageError is a fault in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends the process at once
	// `list | head` must not kill it with messages in hand.
	signal.Ignore(syscall.SIGPIPE)
	a := &app{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr, interactive: isTerminal(os.Stdin)}
	os.Exit(a.run(ctx, os.Args[1:]))
}

func (a *app) run(ctx context.Context, args []string) int {
	defer a.close()
	root := a.root()
	root.SetArgs(args)
	cmd, err := root.ExecuteContextC(ctx)
	if _, ours := errors.AsType[*os.PathError](err); err == nil || (ours && errors.Is(err, syscall.EPIPE) && !a.saving) {
		return 0
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		fmt.Fprintln(a.stderr, "millpond: interrupted; nothing was lost")
		return exitInterrupted
	}
	fmt.Fprintln(a.stderr, "millpond:", safeLines(hideLogins(err.Error())))
	_, usage := errors.AsType[usageError](err)
	switch {
	case usage || !a.started:
		fmt.Fprintf(a.stderr, "See `%s --help`.\n", cmd.CommandPath())
		return exitUsage
	case errors.Is(err, deadletter.ErrPartial):
		return exitPartial
	case errors.Is(err, deadletter.ErrNotFound), errors.Is(err, topology.ErrMissing), errors.Is(err, topology.ErrDrift):
		return exitNotFound
	}
	return exitFailed
}
