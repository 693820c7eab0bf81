package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/span"
	"github.com/millpond-go/millpond/topology"
)

func (a *app) statusCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "status [QUEUE...]",
		Short: "Count the messages that are ready, waiting, held and parked",
		Long: `Count the messages that are ready, waiting, held and parked.

Held messages are due, but their destination is missing or full. Suspects may have crashed
a process, and wait to run alone. Under TIERS, "other" counts the retries whose delay no
policy lists, as with jitter. With no QUEUE, the management API finds the queues.
The blocked keys of an ordered queue are counted by the instance that owns it.
A count that is unknown is shown as ?, or as null in JSON.`,
		Example: `  millpond status orders payments
  millpond status orders --backoff 7s,90s
  millpond status --management-url http://localhost:15672 --json`,
		ValidArgsFunction: a.completeQueues,
		RunE: func(cmd *cobra.Command, queues []string) error {
			client, err := a.open(cmd.Context())
			if err != nil {
				return err
			}
			status, err := client.Status(cmd.Context(), queues...)
			switch {
			case errors.Is(err, deadletter.ErrNoManagement):
				return usagef("%w with --management-url", err)
			case err != nil:
				return err
			case asJSON:
				err = a.printStatusJSON(status, askOwners(cmd.Context(), client, status))
			default:
				err = a.printStatus(status, askOwners(cmd.Context(), client, status), client.CatchAll())
			}
			for _, q := range status.Queues {
				if !q.Exists && len(queues) > 0 && q.Name != client.CatchAll() {
					err = errors.Join(err, fmt.Errorf("queue %q %w", q.Name, topology.ErrMissing))
				}
			}
			if status.Harm != nil {
				err = errors.Join(err, status.Harm)
			}
			return errors.Join(err, uncounted(status))
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	a.tableFlags(cmd)
	return cmd
}

// uncounted names the DLQs, tiers and rungs that gave no count.
func uncounted(status deadletter.Status) (err error) {
	depths := []deadletter.Depth{status.CatchAll}
	for _, q := range status.Queues {
		depths = append(depths, q.DLQ)
		for _, tier := range q.Delays() {
			depths = append(depths, tier.Depth)
		}
	}
	for _, depth := range depths {
		if depth.Unknown {
			err = errors.Join(err, fmt.Errorf("queue %q %w", depth.Name, deadletter.ErrStalled))
		}
	}
	return err
}

func (a *app) printStatusJSON(status deadletter.Status, orders []orderStatus) error {
	text, err := json.Marshal(struct {
		deadletter.Status
		Order []orderStatus `json:"order"`
	}{status, orders})
	if err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	var tree any
	if err := decoder.Decode(&tree); err != nil {
		return err
	}
	nullUnknown(tree)
	return json.NewEncoder(safeJSON{a.stdout}).Encode(tree)
}

// nullUnknown keeps a script from taking an unknown count for 0.
func nullUnknown(tree any) {
	switch node := tree.(type) {
	case []any:
		for _, child := range node {
			nullUnknown(child)
		}
	case map[string]any:
		if node["unknown"] == true {
			node["messages"], node["consumers"] = nil, nil
		}
		if node["held_unknown"] == true {
			node["held"] = nil
		}
		for _, child := range node {
			nullUnknown(child)
		}
	}
}

func countCell(n int, unknown bool) string {
	if unknown {
		return "?"
	}
	return strconv.Itoa(n)
}

func (a *app) printStatus(status deadletter.Status, orders []orderStatus, catchAll string) error {
	table := newTable(a.stdout)
	fmt.Fprintln(table, "QUEUE\tREADY\tCONSUMERS\tWAITING\tHELD\tSUSPECTS\tPARKED\tTIERS")
	var notes []string
	var noStatistics bool
	for _, q := range status.Queues {
		ready, parked := "missing", "no DLQ"
		if q.Exists {
			ready = countCell(q.Messages, q.Unknown)
		}
		held := countCell(q.HeldBack(), status.Partial || q.HeldBackUnknown())
		noStatistics = noStatistics || q.HeldBackUnknown()
		if q.DLQ.Exists || a.usesTable() {
			parked = countCell(q.Parked(), q.DLQ.Unknown)
		}
		var tiers []string
		for _, tier := range q.Tiers {
			name := span.Format(tier.Delay)
			if tier.Priority > 0 {
				name += fmt.Sprintf(".p%d", tier.Priority)
			}
			tiers = append(tiers, name+":"+countCell(tier.Messages, tier.Unknown))
		}
		if rungs := (deadletter.QueueStatus{Rungs: q.Rungs}); len(q.Rungs) > 0 {
			tiers = append(tiers, "other:"+countCell(rungs.Waiting(), rungs.WaitingUnknown()))
		}
		consumers := countCell(q.Consumers, q.Unknown)
		if q.Paused {
			consumers += " (paused)"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", safe(q.Name), ready, consumers,
			countCell(q.Waiting(), q.WaitingUnknown()), held, countCell(q.Suspects.Messages, q.Suspects.Unknown), parked, strings.Join(tiers, " "))
		if q.DLQ.Consumers > 0 {
			notes = append(notes, fmt.Sprintf("Someone is reading %s, so its count may be off.", safe(q.DLQ.Name)))
		}
	}
	notes = append(notes, printOrders(table, orders)...)
	if len(status.Ladder) > 0 {
		fmt.Fprintln(table, "\nLADDER\tWAITING\tHELD")
	}
	for _, rung := range status.Ladder {
		fmt.Fprintf(table, "%s\t%s\t%s\n", safe(rung.Name), countCell(rung.Messages, rung.Unknown), countCell(rung.Held, rung.HeldUnknown))
	}
	if n := status.CatchAll.Messages; n > 0 {
		fmt.Fprintf(table, "\nThe catch-all has %s of no known queue: millpond dlq list %s\n", messages(n), safe(catchAll))
	}
	if status.Partial {
		notes = append(notes, "This may be partial: AMQP shows no held messages, priorities or broker policies, and only tiers with round delays.\nAdd --management-url for all of it, or --backoff for other delays.")
	} else if noStatistics {
		notes = append(notes, "HELD needs the broker's statistics, which are off or do not cover every tier yet.")
	}
	err := table.Flush()
	for _, note := range notes {
		fmt.Fprintln(a.stderr, note)
	}
	return err
}
