package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/queuespec"
)

// Each pause waits for its marker to age, so several go together.
const pausesAtOnce = 32

func (a *app) pauseCommand() *cobra.Command {
	return a.setPaused(true, (*deadletter.Client).Pause, &cobra.Command{
		Use: "pause QUEUE...", Short: "Stop every instance from handling a queue's messages",
		Long: `Stop every instance from handling a queue's messages, until "millpond resume".

Running calls finish, and no other starts after five seconds. New instances start paused, and
the pause survives a restart of the broker. Messages stay in the queue, and no retry is spent.`,
		Example: "  millpond pause orders\n  millpond status orders\n  millpond resume orders",
	})
}

func (a *app) resumeCommand() *cobra.Command {
	return a.setPaused(false, (*deadletter.Client).Resume, &cobra.Command{
		Use: "resume QUEUE...", Short: "Let every instance handle a paused queue's messages again",
		Example: "  millpond resume orders",
	})
}

func (a *app) setPaused(paused bool, set func(*deadletter.Client, context.Context, string) error, cmd *cobra.Command) *cobra.Command {
	var asJSON bool
	cmd.Args, cmd.ValidArgsFunction = cobra.MinimumNArgs(1), a.completeQueues
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a JSON object for each queue")
	cmd.RunE = func(cmd *cobra.Command, queues []string) error {
		queues = slices.Compact(slices.Sorted(slices.Values(queues)))
		for _, queue := range queues {
			if err := queuespec.CheckName(queue); err != nil {
				return usagef("QUEUE is %w", err)
			}
		}
		client, err := a.open(cmd.Context())
		if err != nil {
			return err
		}
		errs := make([]error, len(queues))
		var setting errgroup.Group
		setting.SetLimit(pausesAtOnce)
		for i, queue := range queues {
			setting.Go(func() error {
				errs[i] = set(client, cmd.Context(), queue)
				return nil
			})
		}
		_ = setting.Wait()
		for i, queue := range queues {
			switch {
			case errs[i] != nil:
			case asJSON:
				errs[i] = json.NewEncoder(safeJSON{a.stdout}).Encode(map[string]any{"queue": queue, "paused": paused})
			case paused:
				fmt.Fprintf(a.stdout, "Queue %s is paused.\n", safe(queue))
			default:
				fmt.Fprintf(a.stdout, "Queue %s is not paused now.\n", safe(queue))
			}
		}
		return errors.Join(errs...)
	}
	return cmd
}
