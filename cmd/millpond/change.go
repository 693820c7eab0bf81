package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/display"
	"github.com/millpond-go/millpond/topology"
)

// change is a command that takes messages out of the dead letters.
type change struct {
	selection
	all, yes, dryRun bool
	// question has a place for the count and one for the queue.
	question, doing, did string
	// preview finds how many messages match, and how many of those it would leave alone.
	preview func(ctx context.Context) (matched, left int, err error)
	apply   func(ctx context.Context, onProgress func(deadletter.Progress)) (deadletter.Progress, error)
}

const maxDestinationsShown = 10

func (a *app) replayCommand() *cobra.Command {
	c := change{question: "Replay %s from %s?", doing: "replaying", did: "replayed"}
	var options deadletter.ReplayOptions
	cmd := &cobra.Command{
		Use:   "replay QUEUE [ID...]",
		Short: "Send parked messages back to the queue that failed them",
		Long: `Send parked messages back to the queue that failed them, with a fresh budget of retries.
A handler's output goes to where it was going. Each is removed only once the broker has
confirmed its copy.

With --body, --set-header or --remove-header, it sends a corrected message in place of the one
that ID names, and marks it as edited. The original is first saved in a file that import reads.`,
		Example: `  millpond dlq replay orders 5d1f0c9b3a7e4c21
  millpond dlq replay orders --error timeout --since 2h --dry-run
  millpond dlq replay orders --all --rate 100 --yes
  millpond dlq replay orders 5d1f0c9b3a7e4c21 --body fixed.json --set-header tenant=acme
  millpond dlq replay poison_queue --foreign --handler billing --to orders_billing`,
	}
	a.rateFlag(cmd, &options.Rate)
	cmd.Flags().StringVar(&options.To, "to", "", "send them to the queue with this `NAME` instead")
	c.preview = func(ctx context.Context) (int, int, error) { return a.previewReplay(ctx, &c.selection, options) }
	c.apply = func(ctx context.Context, onProgress func(deadletter.Progress)) (deadletter.Progress, error) {
		options.OnProgress = onProgress
		return c.Replay(ctx, c.filter, options)
	}
	var edit editFlags
	edit.addTo(cmd)
	c.changeFlags(cmd)
	return a.onSource(cmd, &c.selection, func(ctx context.Context, ids []string) error {
		if edit.given() {
			return a.replayEdited(ctx, &c, ids, edit, options)
		}
		return a.runChange(ctx, &c, ids)
	})
}

// rateFlag is for a command that sends parked messages, and so needs the broker even with a table.
func (a *app) rateFlag(cmd *cobra.Command, rate *float64) {
	cmd.Flags().Float64Var(rate, "rate", 0, "send at most `N` parked messages a second (default no limit)")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if cmd.Flags().Changed("rate") && (*rate <= 0 || math.IsNaN(*rate)) {
			return usagef("--rate is %v; use messages per second, above 0", *rate)
		}
		if a.config.URL == "" {
			return errNoBroker
		}
		return nil
	}
}

// previewReplay also shows where the messages would go.
func (a *app) previewReplay(ctx context.Context, s *selection, options deadletter.ReplayOptions) (matched, left int, err error) {
	var end func()
	options.OnProgress, end = a.progress("counting")
	counts, err := s.Destinations(ctx, s.filter, options)
	if end(); err != nil && !errors.Is(err, deadletter.ErrNotFound) {
		return 0, 0, err
	}
	shown, elsewhere := 0, 0
	for _, to := range counts {
		switch matched += to.Count; {
		case to.Destination == topology.Destination{}:
			left = to.Count
		case shown == maxDestinationsShown:
			elsewhere += to.Count
		default:
			shown++
			fmt.Fprintf(a.stderr, "%s to %s\n", messages(to.Count), safe(display.Destination(to.Destination)))
		}
	}
	if elsewhere > 0 {
		fmt.Fprintf(a.stderr, "%s to other destinations\n", messages(elsewhere))
	}
	if left > 0 {
		advice := fmt.Sprintf("%s cannot be replayed without --to: the headers do not say for sure which queue failed them", messages(left))
		if s.foreign && a.config.ManagementURL == "" {
			advice += "; for Spring's, --management-url may find the queue by its binding"
		}
		if left == matched {
			return 0, 0, errors.New(advice)
		}
		fmt.Fprintln(a.stderr, advice)
	}
	return matched, left, err
}

func (a *app) purgeCommand() *cobra.Command {
	c := change{question: "Purge %s from %s for good?", doing: "purging", did: "purged"}
	c.preview = func(ctx context.Context) (matched, _ int, err error) {
		if c.filter.SelectsAll() {
			matched, err = c.Count(ctx, c.filter)
			return matched, 0, err
		}
		update, end := a.progress("counting")
		defer end()
		progress, err := c.Purge(ctx, c.filter, deadletter.PurgeOptions{DryRun: true, OnProgress: update})
		return progress.Matched, 0, err
	}
	c.apply = func(ctx context.Context, onProgress func(deadletter.Progress)) (deadletter.Progress, error) {
		return c.Purge(ctx, c.filter, deadletter.PurgeOptions{OnProgress: onProgress})
	}
	return a.onChange(&cobra.Command{
		Use:   "purge QUEUE [ID...]",
		Short: "Purge parked messages for good",
		Example: `  millpond dlq purge orders --until 30d

  # Keep a copy. Give both the same past time, so that nothing parked in between is purged.
  millpond dlq export orders --until '2026-01-31 09:00' -o orders.jsonl &&
    millpond dlq purge orders --until '2026-01-31 09:00'`,
	}, &c)
}

func (a *app) onChange(cmd *cobra.Command, c *change) *cobra.Command {
	c.changeFlags(cmd)
	return a.onSource(cmd, &c.selection, func(ctx context.Context, ids []string) error { return a.runChange(ctx, c, ids) })
}

func (c *change) changeFlags(cmd *cobra.Command) {
	cmd.Args = cobra.MinimumNArgs(1)
	c.filterFlags(cmd)
	cmd.Flags().BoolVar(&c.all, "all", false, "select every parked message")
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&c.dryRun, "dry-run", false, "only count")
}

// runChange counts, asks, and then carries out no more than it counted.
func (a *app) runChange(ctx context.Context, c *change, ids []string) error {
	if c.filter.IDs = ids; !c.all && c.filter.SelectsAll() && c.filter.Limit == 0 {
		return usagef("say which messages: give IDs, a filter such as --cause, or --all")
	}
	if c.yes && !c.dryRun {
		return a.carryOut(ctx, c)
	}
	asOf := time.Now()
	n, left, err := c.preview(ctx)
	if err != nil && !errors.Is(err, deadletter.ErrNotFound) {
		return err
	}
	missing := err // the IDs that were found are dealt with first
	switch {
	case c.dryRun:
		_, err = fmt.Fprintf(a.stdout, "%s would be %s.\n", messages(n-left), c.did)
		return cmp.Or(err, missing)
	case n == 0:
		a.sayNone(&c.selection)
		return missing
	}
	if err := a.confirm(ctx, fmt.Sprintf(c.question, messages(n-left), "the dead letters of "+safe(c.queue))); err != nil {
		return err
	}
	c.filter = c.filter.Confirmed(n, asOf)
	return cmp.Or(a.carryOut(ctx, c), missing)
}

func (a *app) carryOut(ctx context.Context, c *change) error {
	update, end := a.progress(c.doing)
	progress, err := c.apply(ctx, update)
	if end(); err == nil || progress.Read > 0 {
		fmt.Fprintf(a.stdout, "%s %s.\n", messages(progress.Done), c.did)
	}
	return err
}
