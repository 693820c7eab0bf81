package main

import (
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
a process, and wait to run alone. With no QUEUE, the management API finds the queues.`,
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
				err = json.NewEncoder(safeJSON{a.stdout}).Encode(status)
			default:
				err = a.printStatus(status, client.CatchAll())
			}
			for _, q := range status.Queues {
				if !q.Exists && len(queues) > 0 && q.Name != client.CatchAll() {
					err = errors.Join(err, fmt.Errorf("queue %q %w", q.Name, topology.ErrMissing))
				}
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	a.tableFlags(cmd)
	return cmd
}

func (a *app) printStatus(status deadletter.Status, catchAll string) error {
	table := newTable(a.stdout)
	fmt.Fprintln(table, "QUEUE\tREADY\tCONSUMERS\tWAITING\tHELD\tSUSPECTS\tPARKED\tTIERS")
	var notes []string
	for _, q := range status.Queues {
		ready, held, parked := "missing", "?", "no DLQ"
		if q.Exists {
			ready = strconv.Itoa(q.Messages)
		}
		if !status.Partial {
			held = strconv.Itoa(q.HeldBack())
		}
		if q.DLQ.Exists || a.usesTable() {
			parked = strconv.Itoa(q.Parked())
		}
		var tiers []string
		for _, tier := range q.Tiers {
			name := span.Format(tier.Delay)
			if tier.Priority > 0 {
				name += fmt.Sprintf(".p%d", tier.Priority)
			}
			tiers = append(tiers, fmt.Sprintf("%s:%d", name, tier.Messages))
		}
		fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%s\t%d\t%s\t%s\n", safe(q.Name), ready, q.Consumers, q.Waiting(), held, q.Suspects.Messages, parked, strings.Join(tiers, " "))
		if q.DLQ.Consumers > 0 {
			notes = append(notes, fmt.Sprintf("Someone is reading %s, so its count may be off.", safe(q.DLQ.Name)))
		}
	}
	if len(status.Ladder) > 0 {
		fmt.Fprintln(table, "\nLADDER\tWAITING\tHELD")
	}
	for _, rung := range status.Ladder {
		fmt.Fprintf(table, "%s\t%d\t%d\n", safe(rung.Name), rung.Messages, rung.Held)
	}
	if n := status.CatchAll.Messages; n > 0 {
		fmt.Fprintf(table, "\nThe catch-all has %s of no known queue: millpond dlq list %s\n", messages(n), safe(catchAll))
	}
	if status.Partial {
		notes = append(notes, "This may be partial: AMQP shows no held messages or priorities, and only tiers with round delays.\nAdd --management-url for all of it, or --backoff for other delays.")
	}
	err := table.Flush()
	for _, note := range notes {
		fmt.Fprintln(a.stderr, note)
	}
	return err
}
