package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
)

func (a *app) wakeCommand() *cobra.Command {
	return a.onWaitingChange(&cobra.Command{
		Use:   "wake QUEUE [ID...]",
		Short: "Send waiting messages to their queue now",
		Long: `Send waiting messages to their queue now: all of them, unless IDs or filters select some.
They keep their retry counts. Each is removed only once the broker has confirmed its copy.`,
		Example: `  millpond waiting wake orders
  millpond waiting wake orders --error "connection refused" --yes`,
	}, &change{question: "Wake %[1]s waiting for {queue}?", doing: "waking", did: "woken"}, true, (*deadletter.Waiting).Wake)
}

func (a *app) parkWaitingCommand() *cobra.Command {
	cmd := a.onWaitingChange(&cobra.Command{
		Use:     "park QUEUE [ID...]",
		Short:   "Give waiting messages up to the dead letters",
		Example: "  millpond waiting park orders --header tenant=acme",
	}, &change{question: "Park %[1]s waiting for {queue}?", doing: "parking", did: "parked"}, false, (*deadletter.Waiting).Park)
	a.tableFlags(cmd)
	return cmd
}

func (a *app) purgeWaitingCommand() *cobra.Command {
	return a.onWaitingChange(&cobra.Command{
		Use:     "purge QUEUE [ID...]",
		Short:   "Purge waiting messages for good",
		Example: "  millpond waiting purge orders --correlation-id 7f3a",
	}, &change{question: "Purge %[1]s waiting for {queue} for good?", doing: "purging", did: "purged"}, false, (*deadletter.Waiting).Purge)
}

type waitingAction func(*deadletter.Waiting, context.Context, deadletter.Filter, deadletter.WaitingOptions) (deadletter.Progress, error)

var errNoneWaits = errors.New("no waiting message matches")

func (a *app) onWaitingChange(cmd *cobra.Command, c *change, allByDefault bool, act waitingAction) *cobra.Command {
	var asJSON bool
	c.changeFlags(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the counts as one JSON object")
	return a.onWaiting(cmd, &c.selection, func(ctx context.Context, w *deadletter.Waiting, ids []string) error {
		var result deadletter.Progress
		c.all = c.all || allByDefault
		c.question = strings.Replace(c.question, "{queue}", strings.ReplaceAll(safe(c.queue), "%", "%%"), 1)
		c.preview = func(ctx context.Context) (_, _ int, err error) {
			if result.Matched, err = a.countWaiting(ctx, w, c.filter, act); result.Matched == 0 && !c.dryRun && (err == nil || errors.Is(err, deadletter.ErrNotFound)) {
				return 0, 0, errNoneWaits
			}
			return result.Matched, 0, err
		}
		c.apply = func(ctx context.Context, onProgress func(deadletter.Progress)) (_ deadletter.Progress, err error) {
			result, err = act(w, ctx, c.filter, deadletter.WaitingOptions{OnProgress: onProgress})
			return result, err
		}
		runner := *a
		if asJSON {
			runner.stdout = io.Discard
		}
		err := runner.runChange(ctx, c, ids)
		if errors.Is(err, errNoneWaits) {
			a.sayNone(&c.selection)
			if err = nil; len(ids) > 0 {
				err = fmt.Errorf("%w: %q", deadletter.ErrNotFound, ids)
			}
		}
		if asJSON && (err == nil || result.Read > 0) {
			return cmp.Or(err, json.NewEncoder(a.stdout).Encode(map[string]int{"matched": result.Matched, "done": result.Done}))
		}
		return err
	})
}

func (a *app) countWaiting(ctx context.Context, w *deadletter.Waiting, filter deadletter.Filter, act waitingAction) (int, error) {
	if filter.SelectsAll() {
		return w.Count(ctx, filter)
	}
	update, end := a.progress("counting")
	defer end()
	progress, err := act(w, ctx, filter, deadletter.WaitingOptions{DryRun: true, OnProgress: update})
	return progress.Matched, err
}
