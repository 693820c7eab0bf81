package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
)

const defaultKeysListed = 100

func (a *app) orderCommand() *cobra.Command {
	cmd := group(&cobra.Command{
		Use:   "order",
		Short: "List, replay and skip the blocked keys of an ordered queue",
		Long: `List, replay and skip the blocked keys of an ordered queue.

A key is blocked while its first message waits or is parked. Only the instance that owns the
queue knows the keys, so one must be running. KEY must be exact, in its letter case too.`,
		Example: `  millpond order list ledger
  millpond order replay ledger acct-17
  millpond order skip ledger acct-17`,
	}, a.listKeysCommand(), a.replayKeyCommand(), a.skipKeyCommand())
	a.inspectionFlags(cmd)
	return cmd
}

// onOrder completes a command whose first argument is QUEUE.
func (a *app) onOrder(cmd *cobra.Command, run func(ctx context.Context, order *deadletter.Order, args []string) error) *cobra.Command {
	a.takesQueueFirst(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if slices.Contains(args, "") {
			return usagef("an argument is empty")
		}
		if a.config.URL == "" {
			return errNoBroker
		}
		client, err := a.open(cmd.Context())
		if err != nil {
			return err
		}
		return run(cmd.Context(), client.Order(args[0]), args)
	}
	return cmd
}

func (a *app) listKeysCommand() *cobra.Command {
	var limit int
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "list QUEUE [KEY]",
		Short: "List the blocked keys, the oldest first",
		Example: `  millpond order list ledger
  millpond order list ledger --limit 5000 --json | jq -r 'select(.parked).key'`,
		Args: cobra.RangeArgs(1, 2),
	}
	cmd.Flags().IntVar(&limit, "limit", defaultKeysListed, "stop after `N` keys")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object a line")
	return a.onOrder(cmd, func(ctx context.Context, order *deadletter.Order, args []string) (err error) {
		keys, total := make([]deadletter.BlockedKey, 1), 1
		switch {
		case limit < 1 || limit > deadletter.MaxBlockedKeys:
			return usagef("--limit is %d; use 1 to %d", limit, deadletter.MaxBlockedKeys)
		case len(args) == 2:
			keys[0], err = order.Get(ctx, args[1])
		default:
			keys, total, err = order.List(ctx, limit)
		}
		switch {
		case err != nil:
			return err
		case asJSON:
			for _, key := range keys {
				if err := json.NewEncoder(safeJSON{a.stdout}).Encode(key); err != nil {
					return err
				}
			}
		case total == 0:
			fmt.Fprintln(a.stderr, "No key is blocked.")
		default:
			err = a.printKeys(keys)
		}
		if total > len(keys) {
			fmt.Fprintf(a.stderr, "These are the oldest %d of %d blocked keys. Raise --limit, or name a KEY.\n", len(keys), total)
		}
		return err
	})
}

// printKeys cuts no key short, as it is what the other commands take.
func (a *app) printKeys(keys []deadletter.BlockedKey) error {
	table, width := newTable(a.stdout), a.room(80)
	fmt.Fprintln(table, "KEY\tBLOCKED SINCE\tBEHIND\tFIRST\tLAST ERROR")
	for _, key := range keys {
		fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%s\n", safe(key.Key), when(key.Since), key.Behind, stateOfFirst(key), cell(key.Error, width))
	}
	return table.Flush()
}

func stateOfFirst(key deadletter.BlockedKey) string {
	switch {
	case key.Parked:
		return "parked"
	case !key.Due.IsZero():
		return "due " + when(key.Due)
	}
	return "on its way"
}
