package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
)

func (a *app) dlqCommand() *cobra.Command {
	cmd := group(&cobra.Command{
		Use:   "dlq",
		Short: "List, replay, purge, export and import parked messages",
		Long: `List, replay, purge, export and import parked messages.

QUEUE is the work queue, such as orders, and not its DLQ. Messages of no known queue are
under millpond. With --foreign, QUEUE is any queue that holds dead letters itself.`,
		Example: `  millpond dlq summary orders
  millpond dlq list orders --table millpond_dead_letters
  millpond dlq list poison_queue --foreign`,
	}, a.listCommand(), a.showCommand(), a.summaryCommand(), a.replayCommand(), a.purgeCommand(), a.exportCommand(), a.importCommand())
	a.inspectionFlags(cmd)
	return cmd
}

// selection is the parked or waiting messages that a command line names.
type selection struct {
	*deadletter.Source
	filter  deadletter.Filter
	queue   string
	foreign bool
	waiting bool
}

// onSource completes a command whose first argument is QUEUE.
func (a *app) onSource(cmd *cobra.Command, s *selection, run func(ctx context.Context, args []string) error) *cobra.Command {
	cmd.Flags().BoolVar(&s.foreign, "foreign", false, "QUEUE holds the dead letters itself, from a dead-letter exchange, Watermill's PoisonQueue, MassTransit, NServiceBus or Spring")
	a.takesQueueFirst(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := s.check(cmd, args); err != nil {
			return err
		}
		if s.foreign && a.usesTable() {
			return usagef("--foreign names a queue and --table a table; use one of them")
		}
		client, err := a.open(cmd.Context())
		if err != nil {
			return err
		}
		if s.queue, s.Source = args[0], client.Source(args[0]); s.foreign {
			s.Source = client.Foreign(s.queue)
		}
		return run(cmd.Context(), args[1:])
	}
	return cmd
}

// takesQueueFirst completes the first argument, and answers a wrong number of them with the command's form.
func (a *app) takesQueueFirst(cmd *cobra.Command) {
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) > 0 {
			return nil, cobra.ShellCompDirectiveDefault
		}
		return a.completeQueues(cmd, args, typed)
	}
	counted := cmd.Args
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if counted(cmd, args) != nil || len(args) == 0 {
			return fmt.Errorf("the form is: %s", cmd.UseLine())
		}
		return nil
	}
}

// check refuses an empty argument, as from an unset shell variable, and a limit that would mean none.
func (s *selection) check(cmd *cobra.Command, args []string) error {
	for _, arg := range args {
		if strings.TrimSpace(arg) == "" {
			return usagef("an argument is empty")
		}
	}
	if cmd.Flags().Changed("limit") && s.filter.Limit < 1 {
		return usagef("--limit is %d; use 1 or more", s.filter.Limit)
	}
	return nil
}
