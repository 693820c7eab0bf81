package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/display"
)

func (a *app) showCommand() *cobra.Command {
	r := &report{app: a}
	cmd := &cobra.Command{
		Use:   "show QUEUE ID",
		Short: "Show one parked message, with its history, headers and body",
		Long:  "Show one parked message. ID is from list, or is the message's own UUID.",
		Example: `  millpond dlq show orders 5d1f0c9b3a7e4c21
  millpond dlq show orders 5d1f0c9b3a7e4c21 --body > order.bin`,
		Args: cobra.ExactArgs(2),
	}
	r.showFlags(cmd, "print it as one JSON object, as export does")
	return a.onSource(cmd, &r.selection, func(ctx context.Context, args []string) error {
		m, err := r.Get(ctx, args[0])
		if err != nil {
			return err
		}
		return r.printOne(m, m, "")
	})
}

func (a *app) printMessage(m deadletter.Message) error {
	table := newTable(a.stdout)
	for _, field := range display.Properties(m, when) {
		fmt.Fprintf(table, "%s\t%s\n", field.Name, safe(field.Value))
	}
	if m.OrderKey != "" {
		fmt.Fprintf(table, "Order key\t%s\n", safe(m.OrderKey))
	}
	fmt.Fprintf(table, "Retries\t%d\nFirst failed\t%s\nParked\t%s\nGroup key\t%s\n", m.Retries, when(m.FirstFailed), when(m.Parked), m.CauseKey())
	if len(m.History) > 0 {
		fmt.Fprintln(table, "\nHistory")
	}
	for _, failure := range m.History {
		fmt.Fprintf(table, "  %s\t%s\n", when(failure.At), safe(failure.Error))
	}
	if len(m.Headers) > 0 {
		fmt.Fprintln(table, "\nHeaders")
	}
	for _, header := range display.Headers(m) {
		fmt.Fprintf(table, "  %s\t%s\t%s\n", safe(header.Name), header.Type, safe(header.Value))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	body, size := display.BodyOf(m), fmt.Sprintf("%d bytes", len(m.Body))
	if body.Compression != "" {
		size += " of " + body.Compression + ", shown expanded"
	}
	_, err := fmt.Fprintf(a.stdout, "\nReason\n%s\n\nBody (%s)\n%s\n", indent(safeLines(m.Reason)), size, indent(readable(body)))
	return err
}

func indent(text string) string { return "  " + strings.ReplaceAll(text, "\n", "\n  ") }

func readable(body display.Body) string {
	text := safeLines(strings.TrimSuffix(body.Text, "\n"))
	if body.Cut {
		text += "\n… for all of it, redirect --body to a file or a pipe"
	}
	return text
}
