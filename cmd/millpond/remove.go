package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/middleware/retry"
)

func (a *app) removeCommand(p *planFlags) *cobra.Command {
	var options deadletter.RemoveOptions
	var yes, asJSON bool
	cmd := &cobra.Command{
		Use: "remove QUEUE", Short: "Remove the queues and shields that Millpond made for a work queue",
		Long: `Remove the queues and shields that Millpond made for a work queue.

The work queue itself is never deleted. If it is in use, or any of the queues holds a message,
nothing is removed. With --prune, only the empty tiers that no --backoff lists are removed, and
the service may be running. This needs the management API, and takes about fifteen seconds.`,
		Example: "  millpond topology remove orders --dry-run\n  millpond topology remove orders --yes\n  millpond topology remove orders --prune --backoff 5m,10m,15m",
		Args:    cobra.ExactArgs(1), ValidArgsFunction: a.completeQueues,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch err := queuespec.CheckName(args[0]); {
			case err != nil:
				return usagef("QUEUE is %w", err)
			case len(a.backoffs) > 0 && !options.Prune:
				return usagef("--backoff names the tiers to keep, so it needs --prune")
			case a.config.ManagementURL == "":
				return usagef("AMQP shows no held messages; set RABBITMQ_MANAGEMENT_URL or --management-url")
			}
			if options.Keep = a.config.Delays; len(a.backoffs) == 0 {
				options.Keep = retry.Config{}.Tiers()
			}
			a.config.AMQP.Vhost = p.vhost
			removal, err := a.remove(cmd.Context(), args[0], options, yes)
			switch {
			case removal.Queues == nil: // it never got as far as looking
			case asJSON:
				err = errors.Join(err, json.NewEncoder(safeJSON{a.stdout}).Encode(removal))
			case options.DryRun:
				fmt.Fprintf(a.stdout, "%s%s would be removed.\n", listRemoval(removal), countRemoval(removal))
			default:
				fmt.Fprintf(a.stdout, "%sRemoved %s.\n", listRemoval(removal), countRemoval(removal))
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&options.Prune, "prune", false, "remove only the tiers that no --backoff lists")
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "only list")
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	return cmd
}

func (a *app) remove(ctx context.Context, queue string, options deadletter.RemoveOptions, yes bool) (deadletter.Removal, error) {
	client, err := a.open(ctx)
	if err != nil {
		return deadletter.Removal{}, err
	}
	dryRun := options
	dryRun.DryRun = true
	plan, err := client.Remove(ctx, queue, dryRun)
	if options.DryRun || len(plan.Queues)+len(plan.Policies) == 0 {
		return plan, err
	}
	if !yes {
		fmt.Fprint(a.stderr, listRemoval(plan))
		if err := a.confirm(ctx, "Remove "+countRemoval(plan)+"?"); err != nil {
			return deadletter.Removal{}, err
		}
	}
	if len(plan.Queues) > 0 && isTerminal(a.stderr) {
		fmt.Fprintln(a.stderr, "Watching the queues for twelve seconds, until the broker's statistics have caught up.")
	}
	options.Only = plan.Queues
	removal, removeErr := client.Remove(ctx, queue, options)
	if removal.Refused != nil {
		maps.Copy(removal.Refused, plan.Refused) // the tiers that a prune has passed over
	}
	return removal, errors.Join(err, removeErr)
}

func listRemoval(removal deadletter.Removal) string {
	var list strings.Builder
	for _, name := range removal.Queues {
		fmt.Fprintln(&list, "queue", safe(name))
	}
	for _, name := range removal.Policies {
		fmt.Fprintln(&list, "policy", safe(name))
	}
	return list.String()
}

func countRemoval(removal deadletter.Removal) string {
	count := func(n int, noun string) string {
		if n != 1 {
			noun += "s"
		}
		return fmt.Sprint(n, " ", noun)
	}
	return count(len(removal.Queues), "queue") + " and " + count(len(removal.Policies), "shield")
}
