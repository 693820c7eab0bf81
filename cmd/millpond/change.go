package main

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
)

// change is a command that takes messages out of the dead letters.
type change struct {
	selection
	all, yes, dryRun bool
	// question has a place for the count and one for the queue.
	question, doing, did string
	apply                func(ctx context.Context, dryRun bool, onProgress func(deadletter.Progress)) (deadletter.Progress, error)
}

func (a *app) replayCommand() *cobra.Command {
	c := change{question: "Replay %s from %s?", doing: "replaying", did: "replayed"}
	var options deadletter.ReplayOptions
	cmd := &cobra.Command{
		Use:   "replay QUEUE [ID...]",
		Short: "Send parked messages back to the queue that failed them",
		Long: `Send parked messages back to the queue that failed them, with a fresh budget of retries.
Each is removed only once the broker has confirmed its copy.`,
		Example: `  millpond dlq replay orders 5d1f0c9b3a7e4c21
  millpond dlq replay orders --error timeout --since 2h --dry-run
  millpond dlq replay orders --all --rate 100 --yes
  millpond dlq replay poison_queue --foreign --handler billing --to orders_billing`,
		PreRunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("rate") && (options.Rate <= 0 || math.IsNaN(options.Rate)) {
				return usagef("--rate is %v; use messages per second, above 0", options.Rate)
			}
			if a.config.URL == "" {
				return errNoBroker
			}
			return nil
		},
	}
	cmd.Flags().Float64Var(&options.Rate, "rate", 0, "send at most `N` messages a second (default no limit)")
	cmd.Flags().StringVar(&options.To, "to", "", "send them to the queue with this `NAME` instead")
	c.apply = func(ctx context.Context, dryRun bool, onProgress func(deadletter.Progress)) (deadletter.Progress, error) {
		options.DryRun, options.OnProgress = dryRun, onProgress
		return c.Replay(ctx, c.filter, options)
	}
	return a.onChange(cmd, &c)
}

func (a *app) purgeCommand() *cobra.Command {
	c := change{question: "Delete %s from %s for good?", doing: "deleting", did: "deleted"}
	c.apply = func(ctx context.Context, dryRun bool, onProgress func(deadletter.Progress)) (deadletter.Progress, error) {
		return c.Purge(ctx, c.filter, deadletter.PurgeOptions{DryRun: dryRun, OnProgress: onProgress})
	}
	return a.onChange(&cobra.Command{
		Use:   "purge QUEUE [ID...]",
		Short: "Delete parked messages for good",
		Example: `  millpond dlq purge orders --until 30d
  millpond dlq export orders -o orders.jsonl && millpond dlq purge orders --all`,
	}, &c)
}

func (a *app) onChange(cmd *cobra.Command, c *change) *cobra.Command {
	cmd.Args = cobra.MinimumNArgs(1)
	c.filterFlags(cmd)
	cmd.Flags().BoolVar(&c.all, "all", false, "select every parked message")
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&c.dryRun, "dry-run", false, "only count")
	return a.onSource(cmd, &c.selection, func(ctx context.Context, ids []string) error {
		if c.filter.IDs = slices.Compact(slices.Sorted(slices.Values(ids))); !c.all && !c.narrowed() && c.filter.Limit == 0 {
			return usagef("say which messages: give IDs, a filter such as --cause, or --all")
		}
		limited := c.filter.Limit > 0
		if c.dryRun || !c.yes {
			n, err := a.count(ctx, c)
			switch {
			case err != nil:
				return err
			case c.dryRun:
				_, err = fmt.Fprintf(a.stdout, "%s would be %s.\n", messages(n), c.did)
				return err
			case n == 0:
				a.sayNone(&c.selection)
				return c.missing(0)
			}
			if err := a.confirm(ctx, fmt.Sprintf(c.question, messages(n), "the dead letters of "+safe(c.queue))); err != nil {
				return err
			}
			c.filter.Limit = n // not those parked while the question stood
		}
		update, end := a.progress(c.doing)
		progress, err := c.apply(ctx, false, update)
		if end(); err == nil || progress.Read > 0 {
			fmt.Fprintf(a.stdout, "%s %s.\n", messages(progress.Done), c.did)
		}
		if err != nil || limited {
			return err
		}
		return c.missing(progress.Matched)
	})
}

func (a *app) count(ctx context.Context, c *change) (int, error) {
	if !c.narrowed() {
		return c.Count(ctx, c.filter)
	}
	update, end := a.progress("counting")
	defer end()
	progress, err := c.apply(ctx, true, update)
	return progress.Matched, err
}

func (c *change) missing(matched int) error {
	if n := len(c.filter.IDs); matched < n {
		return fmt.Errorf("%w: %d of the %d IDs matched", deadletter.ErrNotFound, matched, n)
	}
	return nil
}
