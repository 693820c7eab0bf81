package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
)

func (a *app) exportCommand() *cobra.Command {
	var s selection
	var path string
	cmd := &cobra.Command{
		Use:   "export QUEUE [ID...]",
		Short: "Write parked messages as lossless JSON Lines, and leave them parked",
		Example: `  millpond dlq export orders -o orders.jsonl
  millpond dlq export orders --since 1d | gzip > today.jsonl.gz`,
		Args: cobra.MinimumNArgs(1),
	}
	s.filterFlags(cmd)
	cmd.Flags().StringVarP(&path, "output", "o", "-", "write to this new `FILE`; - is standard output")
	return a.onSource(cmd, &s, func(ctx context.Context, ids []string) (err error) {
		s.filter.IDs, a.saving = ids, true
		out := a.stdout
		var progress deadletter.Progress
		if path != "-" {
			// An older export may be the only copy of what it holds.
			file, failure := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
			if failure != nil {
				return failure
			}
			defer func() {
				if err = errors.Join(err, file.Sync(), file.Close()); err != nil && progress.Done == 0 {
					_ = os.Remove(path)
				}
			}()
			out = file
		} else if isTerminal(out) {
			return usagef("an export is not for a terminal; redirect it, use --output, or look with `list --json`")
		}
		update, end := a.progress("exporting")
		progress, err = s.Export(ctx, out, s.filter, update)
		if end(); err == nil {
			fmt.Fprintf(a.stderr, "%s exported.\n", messages(progress.Done))
		} else if progress.Done > 0 {
			fmt.Fprintf(a.stderr, "The export is incomplete: it has %s.\n", messages(progress.Done))
		}
		return err
	})
}

func (a *app) importCommand() *cobra.Command {
	var s selection
	var options deadletter.ImportOptions
	cmd := &cobra.Command{
		Use:   "import QUEUE [FILE]",
		Short: "Park the messages of an export file",
		Long: `Park the messages of an export file, or of standard input. No handler sees them until you
replay them. The whole file is checked before anything is sent.`,
		Example: `  millpond dlq import orders orders.jsonl
  gunzip < today.jsonl.gz | millpond dlq import orders --table millpond_dead_letters`,
		Args: cobra.RangeArgs(1, 2),
	}
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "only check the file and count")
	cmd.Flags().BoolP("yes", "y", false, "accepted for scripts; an import removes nothing, so it never asks")
	return a.onSource(cmd, &s, func(ctx context.Context, args []string) error {
		file, err := a.input(args)
		if err != nil {
			return err
		}
		var end func()
		options.OnProgress, end = a.progress("importing")
		progress, err := s.Import(ctx, file, options)
		switch end(); {
		case err != nil && progress.Read == 0:
			return fmt.Errorf("%w; nothing was imported", err)
		case options.DryRun:
			fmt.Fprintf(a.stdout, "%s would be imported.\n", messages(progress.Total))
		default:
			fmt.Fprintf(a.stdout, "%s imported.\n", messages(progress.Done))
		}
		return err
	})
}

// input returns a file that can be read twice. What comes through a pipe is spooled.
func (a *app) input(args []string) (io.ReadSeeker, error) {
	in := a.stdin
	if len(args) > 0 && args[0] != "-" {
		file, err := os.Open(args[0])
		if err != nil {
			return nil, err
		}
		a.closers = append(a.closers, func() { _ = file.Close() })
		if _, err := file.Seek(0, io.SeekStart); err == nil {
			return file, nil
		}
		in = file
	} else if isTerminal(in) {
		return nil, usagef("name a FILE, or pipe one in")
	}
	file, err := os.CreateTemp("", "millpond-import-")
	if err != nil {
		return nil, err
	}
	a.closers = append(a.closers, func() { _, _ = file.Close(), os.Remove(file.Name()) })
	return spool{file, io.TeeReader(in, file)}, nil
}

// spool saves a stream as it is read, so that a bad line is refused without waiting for the rest.
type spool struct {
	io.ReadSeeker           // what has been saved
	rest          io.Reader // appends to that
}

func (s spool) Read(p []byte) (int, error) {
	if n, err := s.ReadSeeker.Read(p); !errors.Is(err, io.EOF) {
		return n, err
	}
	return s.rest.Read(p)
}
