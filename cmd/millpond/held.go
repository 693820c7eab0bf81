package main

import (
	"fmt"

	"github.com/spf13/cobra"
)

func (a *app) parkHeldCommand() *cobra.Command {
	var yes, dryRun bool
	cmd := &cobra.Command{
		Use:   "park-held",
		Short: "Park the delayed messages that are due and that no queue takes",
		Long: `Park the delayed messages that are due and that no queue takes.

They move to the catch-all, from where "millpond dlq replay millpond" sends each to its
destination. Messages that were only stuck behind them are delivered. This needs the management
API and the policymaker tag. A missing queue or exchange is stood in for while it runs.`,
		Example: "  millpond park-held --dry-run\n  millpond park-held --yes",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if a.config.ManagementURL == "" {
				return usagef("AMQP shows no held messages; set RABBITMQ_MANAGEMENT_URL or --management-url")
			}
			ctx := cmd.Context()
			client, err := a.open(ctx)
			if err != nil {
				return err
			}
			exits, err := client.Held(ctx)
			if err != nil {
				return err
			}
			if len(exits) == 0 {
				fmt.Fprintln(a.stdout, "No delayed message is held.")
				if !dryRun {
					_, err = client.ParkHeld(ctx, nil) // to tidy up after a run that was killed
				}
				return err
			}
			table := newTable(a.stdout)
			fmt.Fprintln(table, "EXIT\tHELD")
			for _, exit := range exits {
				fmt.Fprintf(table, "%s\t%d\n", safe(exit.Name), exit.Messages)
			}
			if err := table.Flush(); err != nil || dryRun {
				return err
			}
			if !yes {
				if err := a.confirm(ctx, "Park those of them that no queue takes?"); err != nil {
					return err
				}
			}
			parked, err := client.ParkHeld(ctx, exits)
			fmt.Fprintf(a.stdout, "%s parked: millpond dlq list %s\n", messages(parked), safe(client.CatchAll()))
			return err
		},
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "only count")
	return cmd
}
