package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
)

// keyChange is a command that lets a blocked key go on.
type keyChange struct {
	// question says what is to be done.
	question func(deadletter.BlockedKey) string
	// apply returns how many messages it sent, and did says what became of them.
	apply func(context.Context, *deadletter.Order, deadletter.BlockedKey, deadletter.KeyOptions) (deadletter.Progress, error)
	did   func(sent int) string
}

func (a *app) replayKeyCommand() *cobra.Command {
	return a.onKeyChange(&cobra.Command{
		Use:   "replay QUEUE KEY",
		Short: "Have a blocked key try again now",
		Long: `Have a blocked key try again now. Its parked messages are replayed and its waiting ones are
woken, and they run in their order. A message that was skipped stays parked.`,
		Example: "  millpond order replay ledger acct-17",
	}, keyChange{
		question: func(key deadletter.BlockedKey) string {
			return fmt.Sprintf("Replay %s of key %s", messages(key.Behind+1), safe(key.Key))
		},
		apply: func(ctx context.Context, order *deadletter.Order, key deadletter.BlockedKey, options deadletter.KeyOptions) (deadletter.Progress, error) {
			return order.Replay(ctx, key.Key, options)
		},
		did: func(sent int) string { return messages(sent) + " replayed or woken." },
	})
}

func (a *app) skipKeyCommand() *cobra.Command {
	var missing bool
	cmd := &cobra.Command{
		Use:   "skip QUEUE KEY",
		Short: "Let a blocked key go on without its first message",
		Long: `Let a blocked key go on without its first message, which stays parked, or is parked if it waits.
The rest run at once, in their order. If the skipped message is replayed later, it runs behind them.`,
		Example: "  millpond order skip ledger acct-17",
	}
	cmd.Flags().BoolVar(&missing, "missing", false, "skip the key's first messages that are neither parked nor waiting, as after rabbitmqctl purge_queue")
	return a.onKeyChange(cmd, keyChange{
		question: func(key deadletter.BlockedKey) string {
			if missing {
				return fmt.Sprintf("Skip the missing messages at the front of key %s, and run the rest without them", safe(key.Key))
			}
			return fmt.Sprintf("Skip the first message of key %s, and run %s without it", safe(key.Key), messages(key.Behind))
		},
		apply: func(ctx context.Context, order *deadletter.Order, key deadletter.BlockedKey, options deadletter.KeyOptions) (deadletter.Progress, error) {
			return order.Skip(ctx, key, deadletter.SkipOptions{KeyOptions: options, Missing: missing})
		},
		did: func(sent int) string {
			if missing {
				return fmt.Sprintf("The missing messages were skipped. %s sent on.", messages(sent))
			}
			return fmt.Sprintf("The first message was skipped, and is parked. %s sent on.", messages(sent))
		},
	})
}

// onKeyChange shows the key and asks before it acts.
func (a *app) onKeyChange(cmd *cobra.Command, c keyChange) *cobra.Command {
	var yes, dryRun bool
	var options deadletter.KeyOptions
	cmd.Args = cobra.ExactArgs(2)
	a.rateFlag(cmd, &options.Rate)
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only show the key, and what would be done")
	return a.onOrder(cmd, func(ctx context.Context, order *deadletter.Order, args []string) error {
		key, err := order.Get(ctx, args[1])
		if err == nil && (dryRun || !yes) {
			err = a.printKeys([]deadletter.BlockedKey{key})
		}
		switch {
		case err != nil:
		case dryRun:
			_, err = fmt.Fprintf(a.stdout, "Not done: %s.\n", c.question(key))
			return err
		case !yes:
			err = a.confirm(ctx, c.question(key)+"?")
		}
		if err != nil {
			return err
		}
		var end func()
		options.OnProgress, end = a.progress("sending")
		progress, err := c.apply(ctx, order, key, options)
		if end(); err == nil || progress.Done > 0 {
			fmt.Fprintln(a.stdout, c.did(progress.Done))
		}
		return err
	})
}
