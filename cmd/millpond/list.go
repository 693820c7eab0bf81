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

func (a *app) listCommand() *cobra.Command {
	var s selection
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list QUEUE [ID...]",
		Short: "List parked messages, one a line",
		Example: `  millpond dlq list orders --limit 20
  millpond dlq list orders --handler billing --since 2h
  millpond dlq list orders --header tenant=acme --body-contains ORD-1042
  millpond dlq list orders --json | jq .body`,
		Args: cobra.MinimumNArgs(1),
	}
	s.filterFlags(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object a line, as export does")
	return a.onSource(cmd, &s, func(ctx context.Context, ids []string) error {
		// Fixed widths, so that rows stream.
		const row, used = "%-16s  %-19s  %7s  %-20s  %s\n", 70
		s.filter.IDs = ids
		encoder, width, listed := json.NewEncoder(safeJSON{a.stdout}), a.room(used), false
		for m, err := range s.List(ctx, s.filter) {
			switch {
			case err != nil:
			case asJSON:
				err = encoder.Encode(m)
			default:
				if !listed {
					fmt.Fprintf(a.stdout, row, "ID", "PARKED", "RETRIES", "HANDLER", "REASON")
				}
				_, err = fmt.Fprintf(a.stdout, row, m.ID, when(m.Parked), strconv.Itoa(m.Retries), cell(m.Handler, 20), cell(keyPrefix(m)+listedReason(m), width))
			}
			if listed = true; err != nil {
				return err
			}
		}
		if !listed && !asJSON {
			a.sayNone(&s)
		}
		return nil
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

func (a *app) sayNone(s *selection) {
	if !s.filter.SelectsAll() {
		fmt.Fprintln(a.stderr, "No parked message matches.")
	} else {
		fmt.Fprintln(a.stderr, "Nothing is parked.")
	}
}

func (a *app) summaryCommand() *cobra.Command {
	var s selection
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "summary QUEUE",
		Short: "Count parked messages by cause",
		Long:  "Count parked messages by cause. Errors that differ only in IDs and numbers fall together,\nbut status codes, error codes and names such as s3 keep them apart.",
		Example: `  millpond dlq summary orders
  millpond dlq replay orders --cause 3f9a1c0e77b2   # a KEY from the summary`,
		Args: cobra.ExactArgs(1),
	}
	s.filterFlags(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object a line")
	return a.onSource(cmd, &s, func(ctx context.Context, _ []string) error {
		groups, err := s.Groups(ctx, s.filter)
		switch {
		case ctx.Err() != nil:
			return err
		case asJSON:
			return cmp.Or(a.printGroupsJSON(groups), err)
		case len(groups) == 0:
			if err == nil {
				a.sayNone(&s)
			}
			return err
		}
		table, width := newTable(a.stdout), a.room(65)
		fmt.Fprintln(table, "COUNT\tKEY\tLAST PARKED\tHANDLER\tCAUSE")
		for _, g := range groups {
			fmt.Fprintf(table, "%d\t%s\t%s\t%s\t%s\n", g.Count, cell(g.Key, 12), when(g.Last), cell(g.Handler, 20), cell(g.Cause, width))
		}
		return cmp.Or(table.Flush(), err)
	})
}

func (a *app) printGroupsJSON(groups []deadletter.Group) error {
	type line struct {
		Key      string    `json:"key"`
		Cause    string    `json:"cause"`
		Handler  string    `json:"handler"`
		Count    int       `json:"count"`
		First    time.Time `json:"first,omitzero"`
		Last     time.Time `json:"last,omitzero"`
		SampleID string    `json:"sample_id"`
	}
	for _, g := range groups {
		if err := json.NewEncoder(safeJSON{a.stdout}).Encode(line(g)); err != nil {
			return err
		}
	}
	return nil
}
