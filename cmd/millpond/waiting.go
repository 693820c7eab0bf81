package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
)

func (a *app) waitingCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:   "waiting",
		Short: "List, wake, park and purge the messages that wait for a retry",
		Long: `List, wake, park and purge the messages that wait for a retry.

QUEUE is the work queue, such as orders. Snoozed and put-off messages are included, and delayed
publishes are not. A message that is read goes on waiting as a copy with the same due time.`,
		Example: `  millpond waiting summary orders
  millpond waiting wake orders --error "connection refused"`,
	}, a.waitingSummaryCommand(), a.waitingListCommand(), a.waitingShowCommand(), a.wakeCommand(), a.parkWaitingCommand(), a.purgeWaitingCommand())
}

// onWaiting completes a command whose first argument is QUEUE. Call it after the filter's flags are added.
func (a *app) onWaiting(cmd *cobra.Command, s *selection, run func(ctx context.Context, w *deadletter.Waiting, args []string) error) *cobra.Command {
	a.onSource(cmd, s, nil) // for its completion and its count of arguments
	for name, usage := range map[string]string{
		"since": "only what last failed since: 2h or '90 minutes' (ago), 2006-01-02, '2006-01-02 15:04' or RFC 3339",
		"until": "only what last failed before; as --since",
		"all":   "select every waiting message",
	} {
		if flag := cmd.Flags().Lookup(name); flag != nil {
			flag.Usage = usage
		}
	}
	onlyForParked := []string{"foreign", "handler", "work-queue"}
	for _, name := range onlyForParked {
		_ = cmd.Flags().MarkHidden(name)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := s.check(cmd, args); err != nil {
			return err
		}
		for _, name := range onlyForParked {
			if cmd.Flags().Changed(name) {
				return usagef("--%s is only for parked messages", name)
			}
		}
		if a.config.URL == "" {
			return errNoBroker
		}
		client, err := a.open(cmd.Context())
		if err != nil {
			return err
		}
		s.queue, s.waiting = args[0], true
		if err = run(cmd.Context(), client.Waiting(s.queue), args[1:]); err == nil && a.config.ManagementURL == "" {
			fmt.Fprintln(a.stderr, "AMQP shows no priorities, and only tiers with round delays. Add --management-url for all, or --backoff for other delays.")
		}
		return err
	}
	return cmd
}

func (a *app) waitingSummaryCommand() *cobra.Command {
	r := &report{app: a}
	cmd := &cobra.Command{
		Use:   "summary QUEUE",
		Short: "Count waiting messages by their last error, with their due times",
		Example: `  millpond waiting summary orders
  millpond waiting wake orders --cause 3f9a1c0e77b2   # a KEY from the summary`,
		Args: cobra.ExactArgs(1),
	}
	r.listFlags(cmd, "print one JSON object a line; first and last are due times")
	return a.onWaiting(cmd, &r.selection, func(ctx context.Context, w *deadletter.Waiting, _ []string) error {
		return r.printSummary(ctx, w, "FIRST DUE\tLAST DUE", func(g deadletter.Group) string {
			return when(g.First) + "\t" + when(g.Last)
		})
	})
}

func (a *app) waitingListCommand() *cobra.Command {
	r := &report{app: a}
	cmd := &cobra.Command{
		Use:   "list QUEUE [ID...]",
		Short: "List waiting messages, one a line",
		Example: `  millpond waiting list orders --limit 20
  millpond waiting list orders --json | jq .due`,
		Args: cobra.MinimumNArgs(1),
	}
	r.listFlags(cmd, "print one JSON object a line")
	return a.onWaiting(cmd, &r.selection, func(ctx context.Context, w *deadletter.Waiting, ids []string) error {
		r.filter.IDs = ids
		headings, width := []any{"ID", "DUE", "RETRIES", "LAST ERROR"}, a.room(48)
		return printList(r, w.List(ctx, r.filter), "%-16s  %-19s  %7v  %s\n", headings, func(m deadletter.WaitingMessage) []any {
			return []any{m.ID, when(m.Due), m.Retries, cell(keyPrefix(m.Message)+m.Reason, width)}
		})
	})
}

func (a *app) waitingShowCommand() *cobra.Command {
	r := &report{app: a}
	cmd := &cobra.Command{
		Use:     "show QUEUE ID",
		Short:   "Show one waiting message, with its history, headers and body",
		Long:    "Show one waiting message. ID is from list, or is the message's own UUID.",
		Example: "  millpond waiting show orders 5d1f0c9b3a7e4c21",
		Args:    cobra.ExactArgs(2),
	}
	r.showFlags(cmd, "print it as one JSON object")
	return a.onWaiting(cmd, &r.selection, func(ctx context.Context, w *deadletter.Waiting, args []string) error {
		m, err := w.Get(ctx, args[0])
		if err != nil {
			return err
		}
		return r.printOne(m, m.Message, fmt.Sprintf("Due %s, in %s\n\n", when(m.Due), max(time.Until(m.Due), 0).Round(time.Second)))
	})
}
