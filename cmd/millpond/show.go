package main

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/wire"
)

const maxShownBody = 64 << 10

func (a *app) showCommand() *cobra.Command {
	var s selection
	var asJSON, bodyOnly bool
	cmd := &cobra.Command{
		Use:   "show QUEUE ID",
		Short: "Show one parked message, with its history, headers and body",
		Long:  "Show one parked message. ID is from list, or is the message's own UUID.",
		Example: `  millpond dlq show orders 5d1f0c9b3a7e4c21
  millpond dlq show orders 5d1f0c9b3a7e4c21 --body > order.bin`,
		Args: cobra.ExactArgs(2),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print it as one JSON object, as export does")
	cmd.Flags().BoolVar(&bodyOnly, "body", false, "print only the body: its exact bytes, unless on a terminal")
	cmd.MarkFlagsMutuallyExclusive("json", "body")
	return a.onSource(cmd, &s, func(ctx context.Context, args []string) error {
		m, err := s.Get(ctx, args[0])
		switch {
		case err != nil:
		case asJSON:
			err = json.NewEncoder(safeJSON{a.stdout}).Encode(m)
		case bodyOnly && isTerminal(a.stdout):
			_, err = fmt.Fprintln(a.stdout, readable(m.Body))
		case bodyOnly:
			_, err = a.stdout.Write(m.Body)
		default:
			err = a.printMessage(m)
		}
		return err
	})
}

func (a *app) printMessage(m deadletter.Message) error {
	table := newTable(a.stdout)
	for _, field := range [][2]string{
		{"ID", m.ID}, {"UUID", m.UUID}, {"Queue", m.Queue}, {"Handler", m.Handler}, {"Topic", m.Topic},
		{"Exchange", m.Exchange}, {"Routing key", m.RoutingKey}, {"Retries", fmt.Sprint(m.Retries)},
		{"First failed", when(m.FirstFailed)}, {"Parked", when(m.Parked)}, {"Cause key", m.CauseKey()},
		{"Content type", m.ContentType}, {"Encoding", m.ContentEncoding}, {"Correlation ID", m.CorrelationId},
		{"Message ID", m.MessageId}, {"Reply to", m.ReplyTo}, {"Type", m.Type}, {"App ID", m.AppId}, {"User ID", m.UserId},
		{"Expiration", m.Expiration}, {"Timestamp", when(m.Timestamp)}, {"Priority", fmt.Sprint(m.Priority)},
	} {
		if field[1] != "" && field[1] != "-" {
			fmt.Fprintf(table, "%s\t%s\n", field[0], safe(field[1]))
		}
	}
	if len(m.History) > 0 {
		fmt.Fprintln(table, "\nHistory")
	}
	for _, failure := range m.History {
		fmt.Fprintf(table, "  %s\t%s\n", when(failure.At), safe(failure.Error))
	}
	if len(m.Headers) > 0 {
		fmt.Fprintln(table, "\nHeaders")
	}
	for _, key := range slices.Sorted(maps.Keys(m.Headers)) {
		fmt.Fprintf(table, "  %s\t%s\t%s\n", safe(key), typeName(m.Headers[key]), safe(wire.Text(m.Headers[key])))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	body := readable(m.Body[:min(len(m.Body), maxShownBody)])
	if len(m.Body) > maxShownBody {
		body += "\n… --body prints all of it"
	}
	_, err := fmt.Fprintf(a.stdout, "\nReason\n%s\n\nBody (%d bytes)\n%s\n", indent(safeLines(m.Reason)), len(m.Body), indent(body))
	return err
}

func indent(text string) string { return "  " + strings.ReplaceAll(text, "\n", "\n  ") }

var typeNames = strings.NewReplacer("[]uint8", "bytes", "[]interface {}", "array", "amqp091.Table", "table",
	"amqp091.Decimal", "decimal", "time.Time", "timestamp", "<nil>", "void")

func typeName(value any) string { return typeNames.Replace(fmt.Sprintf("%T", value)) }

func readable(body []byte) string {
	var indented bytes.Buffer
	switch start := body[:min(len(body), 512)]; {
	case json.Indent(&indented, body, "", "  ") == nil:
		return safeLines(indented.String())
	// The last few bytes of the sample may be part of a character.
	case bytes.IndexByte(start, 0) >= 0 || len(bytes.ToValidUTF8(start, nil)) <= len(start)-utf8.UTFMax:
		return strings.TrimSuffix(hex.Dump(body), "\n")
	}
	return safeLines(string(body))
}
