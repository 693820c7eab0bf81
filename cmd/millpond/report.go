package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"time"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/display"
)

// report is a summary, list or show command, of parked messages or of waiting ones.
type report struct {
	*app
	selection
	asJSON, bodyOnly bool
}

func (r *report) listFlags(cmd *cobra.Command, jsonUsage string) {
	r.filterFlags(cmd)
	cmd.Flags().BoolVar(&r.asJSON, "json", false, jsonUsage)
}

func (r *report) showFlags(cmd *cobra.Command, jsonUsage string) {
	cmd.Flags().BoolVar(&r.asJSON, "json", false, jsonUsage)
	cmd.Flags().BoolVar(&r.bodyOnly, "body", false, "print only the body: its exact bytes, unless on a terminal")
	cmd.MarkFlagsMutuallyExclusive("json", "body")
}

func (r *report) printJSON(value any) error { return json.NewEncoder(safeJSON{r.stdout}).Encode(value) }

type grouper interface {
	Groups(context.Context, deadletter.Filter) ([]deadletter.Group, error)
}

// printSummary prints what was read even after an error. headings and cells are the two columns before the cause.
func (r *report) printSummary(ctx context.Context, source grouper, headings string, cells func(deadletter.Group) string) error {
	groups, err := source.Groups(ctx, r.filter)
	switch {
	case ctx.Err() != nil:
		return err
	case r.asJSON:
		return cmp.Or(r.printGroupsJSON(groups), err)
	case len(groups) == 0:
		if err == nil {
			r.sayNone(&r.selection)
		}
		return err
	}
	table, width := newTable(r.stdout), r.room(65)
	fmt.Fprintf(table, "COUNT\tKEY\t%s\tCAUSE\n", headings)
	for _, g := range groups {
		fmt.Fprintf(table, "%d\t%s\t%s\t%s\n", g.Count, cell(g.Key, 12), cells(g), cell(g.Cause, width))
	}
	return cmp.Or(table.Flush(), err)
}

func (r *report) printGroupsJSON(groups []deadletter.Group) error {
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
		if err := r.printJSON(line(g)); err != nil {
			return err
		}
	}
	return nil
}

// printList prints each message as it is read, so format must give its columns fixed widths.
func printList[M any](r *report, messages iter.Seq2[M, error], format string, headings []any, cells func(M) []any) error {
	listed := false
	for m, err := range messages {
		switch {
		case err != nil:
		case r.asJSON:
			err = r.printJSON(m)
		default:
			if !listed {
				fmt.Fprintf(r.stdout, format, headings...)
			}
			_, err = fmt.Fprintf(r.stdout, format, cells(m)...)
		}
		if listed = true; err != nil {
			return err
		}
	}
	if !listed && !r.asJSON {
		r.sayNone(&r.selection)
	}
	return nil
}

// printOne prints value as JSON, or m's body, or all of m under heading.
func (r *report) printOne(value any, m deadletter.Message, heading string) (err error) {
	switch {
	case r.asJSON:
		err = r.printJSON(value)
	case r.bodyOnly && isTerminal(r.stdout):
		_, err = fmt.Fprintln(r.stdout, readable(display.BodyOf(m)))
	case r.bodyOnly:
		_, err = r.stdout.Write(m.Body)
	default:
		fmt.Fprint(r.stdout, heading)
		err = r.printMessage(m)
	}
	return err
}

func (a *app) sayNone(s *selection) {
	state := "parked"
	if s.waiting {
		state = "waiting"
	}
	if s.filter.SelectsAll() {
		fmt.Fprintf(a.stderr, "Nothing is %s.\n", state)
	} else {
		fmt.Fprintf(a.stderr, "No %s message matches.\n", state)
	}
}
