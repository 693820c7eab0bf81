package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/display"
)

func (a *app) listCommand() *cobra.Command {
	r := &report{app: a}
	cmd := &cobra.Command{
		Use:   "list QUEUE [ID...]",
		Short: "List parked messages, one a line",
		Example: `  millpond dlq list orders --limit 20
  millpond dlq list orders --handler billing --since 2h
  millpond dlq list orders --header tenant=acme --body-contains ORD-1042
  millpond dlq list orders --json | jq .body`,
		Args: cobra.MinimumNArgs(1),
	}
	r.listFlags(cmd, "print one JSON object a line, as export does")
	return a.onSource(cmd, &r.selection, func(ctx context.Context, ids []string) error {
		r.filter.IDs = ids
		headings, width := []any{"ID", "PARKED", "RETRIES", "HANDLER", "REASON"}, a.room(70)
		return printList(r, r.List(ctx, r.filter), "%-16s  %-19s  %7v  %-20s  %s\n", headings, func(m deadletter.Message) []any {
			return []any{m.ID, when(m.Parked), m.Retries, cell(m.Handler, 20), cell(keyPrefix(m)+listedReason(m), width)}
		})
	})
}

// keyPrefix starts the last column for a message that has a place in an ordered queue.
func keyPrefix(m deadletter.Message) string {
	if m.OrderKey == "" {
		return ""
	}
	return "[key " + m.OrderKey + "] "
}

func listedReason(m deadletter.Message) string {
	if m.Output {
		return "output to " + safe(display.DestinationOf(m)) + ": " + m.Reason
	}
	if m.EditOf() != "" {
		return "edited: " + m.Reason
	}
	return m.Reason
}

func (a *app) summaryCommand() *cobra.Command {
	r := &report{app: a}
	cmd := &cobra.Command{
		Use:   "summary QUEUE",
		Short: "Count parked messages by cause",
		Long:  "Count parked messages by cause. Errors that differ only in IDs and numbers fall together,\nbut status codes, error codes and names such as s3 keep them apart.",
		Example: `  millpond dlq summary orders
  millpond dlq replay orders --cause 3f9a1c0e77b2   # a KEY from the summary`,
		Args: cobra.ExactArgs(1),
	}
	r.listFlags(cmd, "print one JSON object a line")
	return a.onSource(cmd, &r.selection, func(ctx context.Context, _ []string) error {
		return r.printSummary(ctx, r.Source, "LAST PARKED\tHANDLER", func(g deadletter.Group) string {
			return when(g.Last) + "\t" + cell(g.Handler, 20)
		})
	})
}
