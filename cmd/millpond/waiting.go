package main

import "github.com/spf13/cobra"

func (a *app) waitingCommand() *cobra.Command {
	return group(&cobra.Command{
		Use:   "waiting",
		Short: "List, wake, park and purge the messages that wait for a retry",
	})
}
