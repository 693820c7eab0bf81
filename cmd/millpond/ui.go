package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
)

// A flag would show the password in the process list.
const passwordVariable = "MILLPOND_UI_PASSWORD"

func (a *app) uiCommand() *cobra.Command {
	var config console.Config
	var serve console.ServeConfig
	cmd := &cobra.Command{
		Use:   "ui [QUEUE...]",
		Short: "Serve the web console",
		Long: `Serve the web console. With no QUEUE, the management API finds the queues.
Off loopback it needs a password, in $` + passwordVariable + `.`,
		Example: `  millpond ui orders payments
  millpond ui --management-url http://localhost:15672 --read-only
  millpond ui --foreign billing_error`,
		ValidArgsFunction: a.completeQueues,
		RunE: func(cmd *cobra.Command, queues []string) error {
			if len(queues)+len(config.Foreign) == 0 && a.config.ManagementURL == "" && !a.usesTable() {
				return usagef("%w with --management-url", deadletter.ErrNoManagement)
			}
			client, err := a.open(cmd.Context())
			if err != nil {
				return err
			}
			config.Queues, config.Logger = queues, slog.New(slog.NewTextHandler(a.stderr, nil))
			handler, err := console.New(client, config)
			if err != nil {
				return err
			}
			defer handler.Close()
			serve.Password = os.Getenv(passwordVariable)
			serve.OnListen = func(url string) { fmt.Fprintf(a.stdout, "The console is at %s\n", url) }
			if err = console.Serve(cmd.Context(), handler, serve); errors.Is(err, console.ErrNoPassword) {
				return usagef("%w; the password goes in $%s", err, passwordVariable)
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&serve.Addr, "listen", "", "the `HOST:PORT` to listen on (default 127.0.0.1:8672)")
	flags.StringVar(&serve.User, "user", "millpond", "the user `NAME` that goes with the password")
	flags.StringSliceVar(&config.Hosts, "host", nil, "host `NAMES` to answer to, besides localhost and IP addresses")
	flags.BoolVar(&config.ReadOnly, "read-only", false, "turn off all that changes a queue or a message")
	flags.StringArrayVar(&config.Foreign, "foreign", nil, "also show the `QUEUE` in which something else parks dead letters; may be repeated")
	a.inspectionFlags(cmd)
	return cmd
}
