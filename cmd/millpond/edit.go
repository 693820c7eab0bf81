package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/archive"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/wire"
)

// maxBody is the largest body that any broker takes by default.
const maxBody = 128 << 20

// editFlags is a correction as the command line gives it.
type editFlags struct {
	bodyPath, backupDir string
	set, remove         []string
}

func (e *editFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&e.bodyPath, "body", "", "edit: send the exact bytes of this `FILE` as the body; - is standard input")
	flags.StringArrayVar(&e.set, "set-header", nil, "edit: add or replace a header, as `NAME=VALUE`; may be repeated")
	flags.StringArrayVar(&e.remove, "remove-header", nil, "edit: leave out the header with this `NAME`; may be repeated")
	flags.StringVar(&e.backupDir, "backup-dir", ".", "edit: save the original in this `DIRECTORY`")
}

func (e *editFlags) given() bool { return e.bodyPath != "" || len(e.set)+len(e.remove) > 0 }

func (a *app) replayEdited(ctx context.Context, c *change, ids []string, flags editFlags, options deadletter.ReplayOptions) error {
	if len(ids) != 1 || c.all || !c.filter.SelectsAll() {
		return usagef("an edit is of one message: give one ID, and no filter; to change a header, use --set-header")
	}
	body, err := a.readBody(ctx, flags.bodyPath)
	if err != nil {
		return err
	}
	original, err := c.only(ctx, ids[0])
	if err != nil {
		return err
	}
	edit, err := flags.editOf(original, body)
	if err != nil {
		return err
	}
	dryRun := options
	dryRun.DryRun = true
	if _, err := c.ReplayEdited(ctx, original, edit, dryRun); err != nil {
		return err
	}
	c.filter.IDs = []string{original.ID}
	if _, _, err := a.previewReplay(ctx, &c.selection, options); err != nil {
		return err
	}
	a.printEdit(original, edit)
	if c.dryRun {
		_, err := fmt.Fprintln(a.stdout, "1 message would be edited and replayed.")
		return err
	}
	if !c.yes {
		if err := a.confirm(ctx, "Replay this in place of message "+original.ID+"?"); err != nil {
			return err
		}
	}
	path, err := saveOriginal(flags.backupDir, original)
	if err != nil {
		return fmt.Errorf("nothing was changed, since the original could not be saved (%w); name another place with --backup-dir", err)
	}
	fmt.Fprintf(a.stderr, "The original is saved in %s.\n", safe(path))
	progress, err := c.ReplayEdited(ctx, original, edit, options)
	if progress.Done > 0 {
		fmt.Fprintln(a.stdout, "1 message edited and replayed.")
	}
	return err
}

// readBody returns nil if there is no path.
func (a *app) readBody(ctx context.Context, path string) ([]byte, error) {
	in := a.stdin
	switch path {
	case "":
		return nil, nil
	case "-":
	default:
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		in = file
	}
	body, err := link.Await(ctx, func() ([]byte, error) { return io.ReadAll(io.LimitReader(in, maxBody+1)) })
	switch {
	case err != nil:
		return nil, err
	case len(body) == 0: // as from a command that failed
		return nil, fmt.Errorf("the body in %s is empty", path)
	case len(body) > maxBody:
		return nil, fmt.Errorf("the body in %s is over %d MiB", path, maxBody>>20)
	}
	return body, nil
}

// only finds the message with an ID. It refuses a UUID that different messages share.
func (s *selection) only(ctx context.Context, id string) (found deadletter.Message, _ error) {
	for m, err := range s.List(ctx, deadletter.Filter{IDs: []string{id}}) {
		if err != nil {
			return found, err
		}
		if found.ID != "" && found.ID != m.ID {
			return found, fmt.Errorf("several messages have the UUID %q, among them %s and %s; give the ID of one", id, found.ID, m.ID)
		}
		found = m
	}
	return found, nil
}

// editOf gives a header that is replaced the type that it had, unless it is also removed.
func (e *editFlags) editOf(original deadletter.Message, body []byte) (deadletter.Edit, error) {
	edit := deadletter.Edit{Body: body, SetHeaders: amqp091.Table{}}
	kept := maps.Clone(original.Headers)
	for _, name := range e.remove {
		name = headerName(original, strings.TrimSpace(name))
		edit.RemoveHeaders = append(edit.RemoveHeaders, name)
		delete(kept, name)
	}
	for _, text := range e.set {
		name, value, hasValue := cutHeader(text)
		if name == "" || !hasValue {
			return edit, usagef("--set-header is %q; write NAME=VALUE", text)
		}
		name = headerName(original, name)
		var err error
		if edit.SetHeaders[name], err = archive.ParseLike(kept[name], value); err != nil {
			return edit, usagef("header %q keeps its type: %w; to make it a string, also give it to --remove-header", name, err)
		}
	}
	return edit, nil
}

// headerName finds the message's own spelling of a name, as a filter would.
func headerName(m deadletter.Message, typed string) string {
	if _, exact := m.Headers[typed]; !exact {
		for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
			if strings.EqualFold(name, typed) {
				return name
			}
		}
	}
	return typed
}

func (a *app) printEdit(original deadletter.Message, edit deadletter.Edit) {
	if edit.Body != nil {
		fmt.Fprintf(a.stderr, "The body of %d bytes becomes one of %d.\n", len(original.Body), len(edit.Body))
		if json.Valid(original.Body) && !json.Valid(edit.Body) {
			fmt.Fprintln(a.stderr, "The original is JSON and the new body is not. Check its syntax, and that it is UTF-8 with no byte-order mark.")
		}
	}
	for _, name := range edit.RemoveHeaders {
		fmt.Fprintf(a.stderr, "Header %q is removed.\n", name)
	}
	for _, name := range slices.Sorted(maps.Keys(edit.SetHeaders)) {
		fmt.Fprintf(a.stderr, "Header %q is set to %q.\n", name, wire.Text(edit.SetHeaders[name]))
	}
}

// saveOriginal writes a new export file, and returns once that is on the disk.
func saveOriginal(dir string, m deadletter.Message) (path string, err error) {
	file, err := os.CreateTemp(dir, m.ID+".original-*.jsonl")
	if err != nil {
		return "", err
	}
	if err := errors.Join(json.NewEncoder(file).Encode(m), file.Sync(), file.Close()); err != nil {
		return "", errors.Join(err, os.Remove(file.Name()))
	}
	return filepath.Abs(file.Name())
}
