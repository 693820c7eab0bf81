package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/display"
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
		s.queue = args[0]
		if err = run(cmd.Context(), client.Waiting(s.queue), args[1:]); err == nil && a.config.ManagementURL == "" {
			fmt.Fprintln(a.stderr, "AMQP shows no priorities, and only tiers with round delays. Add --management-url for all, or --backoff for other delays.")
		}
		return err
	}
	return cmd
}

func (a *app) sayNoneWaits(s *selection) {
	if s.filter.SelectsAll() {
		fmt.Fprintln(a.stderr, "Nothing is waiting.")
	} else {
		fmt.Fprintln(a.stderr, "No waiting message matches.")
	}
}

func (a *app) waitingSummaryCommand() *cobra.Command {
	var s selection
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "summary QUEUE",
		Short: "Count waiting messages by their last error, with their due times",
		Example: `  millpond waiting summary orders
  millpond waiting wake orders --cause 3f9a1c0e77b2   # a KEY from the summary`,
		Args: cobra.ExactArgs(1),
	}
	s.filterFlags(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object a line; first and last are due times")
	return a.onWaiting(cmd, &s, func(ctx context.Context, w *deadletter.Waiting, _ []string) error {
		groups, err := w.Groups(ctx, s.filter)
		switch {
		case ctx.Err() != nil:
			return err
		case asJSON:
			return cmp.Or(a.printGroupsJSON(groups), err)
		case len(groups) == 0:
			if err == nil {
				a.sayNoneWaits(&s)
			}
			return err
		}
		table, width := newTable(a.stdout), a.room(65)
		fmt.Fprintln(table, "COUNT\tKEY\tFIRST DUE\tLAST DUE\tCAUSE")
		for _, g := range groups {
			fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\n", g.Count, cell(g.Key, 12), when(g.First), when(g.Last), cell(g.Cause, width))
		}
		return cmp.Or(table.Flush(), err)
	})
}

func (a *app) waitingListCommand() *cobra.Command {
	var s selection
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list QUEUE [ID...]",
		Short: "List waiting messages, one a line",
		Example: `  millpond waiting list orders --limit 20
  millpond waiting list orders --json | jq .due`,
		Args: cobra.MinimumNArgs(1),
	}
	s.filterFlags(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object a line")
	return a.onWaiting(cmd, &s, func(ctx context.Context, w *deadletter.Waiting, ids []string) error {
		// Fixed widths, so that rows stream.
		const row, used = "%-16s  %-19s  %7s  %s\n", 48
		s.filter.IDs = ids
		encoder, width, listed := json.NewEncoder(safeJSON{a.stdout}), a.room(used), false
		for m, err := range w.List(ctx, s.filter) {
			switch {
			case err != nil:
			case asJSON:
				err = encoder.Encode(m)
			default:
				if !listed {
					fmt.Fprintf(a.stdout, row, "ID", "DUE", "RETRIES", "LAST ERROR")
				}
				_, err = fmt.Fprintf(a.stdout, row, m.ID, when(m.Due), strconv.Itoa(m.Retries), cell(keyPrefix(m.Message)+m.Reason, width))
			}
			if listed = true; err != nil {
				return err
			}
		}
		if !listed && !asJSON {
			a.sayNoneWaits(&s)
		}
		return nil
	})
}

func (a *app) waitingShowCommand() *cobra.Command {
	var s selection
	var asJSON, bodyOnly bool
	cmd := &cobra.Command{
		Use:     "show QUEUE ID",
		Short:   "Show one waiting message, with its history, headers and body",
		Long:    "Show one waiting message. ID is from list, or is the message's own UUID.",
		Example: "  millpond waiting show orders 5d1f0c9b3a7e4c21",
		Args:    cobra.ExactArgs(2),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print it as one JSON object")
	cmd.Flags().BoolVar(&bodyOnly, "body", false, "print only the body: its exact bytes, unless on a terminal")
	cmd.MarkFlagsMutuallyExclusive("json", "body")
	return a.onWaiting(cmd, &s, func(ctx context.Context, w *deadletter.Waiting, args []string) error {
		m, err := w.Get(ctx, args[0])
		switch {
		case err != nil:
		case asJSON:
			err = json.NewEncoder(safeJSON{a.stdout}).Encode(m)
		case bodyOnly && isTerminal(a.stdout):
			_, err = fmt.Fprintln(a.stdout, readable(display.BodyOf(m.Message)))
		case bodyOnly:
			_, err = a.stdout.Write(m.Body)
		default:
			fmt.Fprintf(a.stdout, "Due %s, in %s\n\n", when(m.Due), max(time.Until(m.Due), 0).Round(time.Second))
			err = a.printMessage(m.Message)
		}
		return err
	})
}
