package main

import (
	"cmp"
	"context"
	"io"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/middleware/retry"
)

const databaseTimeout = 10 * time.Second

// app is one run of the command.
type app struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	interactive    bool // stdin is a terminal

	config      deadletter.Config
	table       pgtable.Config
	postgresURL string
	backoffs    []string

	started bool // the command line has been accepted
	saving  bool // output that is cut short is a failure
	closers []func()
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "millpond",
		Short: "See where messages are, and replay those that were parked",
		Long: `See where messages are, and replay those that were parked.

Exit codes: 0 done, 1 failed, 2 bad usage, 3 partial because someone else was reading,
4 a queue or message is missing, or a queue has other arguments or a harmful broker policy,
130 interrupted.`,
		Example: `  export AMQP_URL=amqp://localhost
  millpond status orders
  millpond dlq summary orders
  millpond dlq replay orders --error timeout --rate 100`,
		SilenceErrors: true, SilenceUsage: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if err := refuseEmpty(cmd.Flags()); err != nil {
				return err
			}
			return a.settle()
		},
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		root.Version = build.Main.Version
	}
	root.SetIn(a.stdin)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)

	// The environment is read later: as a flag's default, help would show its password.
	flags := root.PersistentFlags()
	flags.StringVar(&a.config.URL, "url", "", "the broker's `URL` (default $AMQP_URL)")
	flags.StringVar(&a.config.ManagementURL, "management-url", "", "the management API's `URL` (default $RABBITMQ_MANAGEMENT_URL)")
	flags.StringArrayVar(&a.backoffs, "backoff", nil, "a policy's `DELAYS`, as in 5m,10m or exponential(initial=1s,retries=5); may be repeated")
	flags.StringVar(&a.config.Scheme.TierName, "tier-name", "", "the `PATTERN` of tier names (default {queue}.retry.{delay})")
	flags.StringVar(&a.config.Scheme.DLQName, "dlq-name", "", "the `PATTERN` of DLQ names (default {queue}.dlq)")
	flags.StringVar(&a.config.Scheme.SuspectsName, "suspects-name", "", "the `PATTERN` of suspects queue names (default {queue}.suspects)")
	flags.StringVar(&a.config.Scheme.Prefix, "prefix", "", "the `NAME` that starts the ladder's and the catch-all's (default millpond)")
	root.AddCommand(a.statusCommand(), a.pauseCommand(), a.resumeCommand(), a.waitingCommand(), a.dlqCommand(), a.orderCommand(), a.parkHeldCommand(), a.topologyCommand(), a.uiCommand())
	return root
}

// group is a command that only holds others. Cobra would take a misspelt one for a success.
func group(cmd *cobra.Command, members ...*cobra.Command) *cobra.Command {
	cmd.Args = cobra.NoArgs
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	cmd.AddCommand(members...)
	return cmd
}

func (a *app) tableFlags(cmd *cobra.Command) {
	flags := cmd.PersistentFlags()
	flags.StringVar(&a.table.Table, "table", "", "work on the Postgres table with this `NAME`, such as "+pgtable.DefaultName)
	flags.StringVar(&a.table.Schema, "schema", "", "the table's `SCHEMA` (default the search path)")
	flags.StringVar(&a.postgresURL, "postgres-url", "", "the table's database `URL` (default $POSTGRES_URL)")
}

func (a *app) inspectionFlags(cmd *cobra.Command) {
	a.tableFlags(cmd)
	cmd.PersistentFlags().BoolVar(&a.config.NoDeliveryLimit, "no-delivery-limit", false, "vouch that the queue has no delivery limit, so that looking never writes to it")
}

// refuseEmpty keeps an unset shell variable from selecting the default target, or every message.
func refuseEmpty(flags *pflag.FlagSet) (err error) {
	flags.Visit(func(flag *pflag.Flag) {
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		if strings.HasPrefix(flag.Value.Type(), "string") && (len(values) == 0 || slices.Contains(values, "")) {
			err = usagef("--%s is empty", flag.Name)
		}
	})
	return err
}

func (a *app) settle() error {
	a.config.URL = cmp.Or(a.config.URL, os.Getenv("AMQP_URL"))
	a.config.ManagementURL = cmp.Or(a.config.ManagementURL, os.Getenv("RABBITMQ_MANAGEMENT_URL"))
	if err := a.config.Scheme.Validate(); err != nil {
		return usageError{err}
	}
	for _, text := range a.backoffs {
		backoff, err := retry.Parse(text)
		if err != nil {
			return usageError{err}
		}
		a.config.Delays = append(a.config.Delays, retry.Tiers(backoff)...)
	}
	a.started = true
	return nil
}

func (a *app) usesTable() bool { return a.table != pgtable.Config{} || a.postgresURL != "" }

var errNoBroker = usagef("no broker was given; set AMQP_URL or --url, as in amqp://user:password@host:5672/vhost")

func (a *app) open(ctx context.Context) (*deadletter.Client, error) {
	config := a.config
	if a.usesTable() {
		table, err := a.openTable(ctx)
		if err != nil {
			return nil, err
		}
		config.Store = table
	} else if config.URL == "" {
		return nil, errNoBroker
	}
	if config.URL == "" {
		config.ManagementURL = ""
	}
	client, err := deadletter.Open(config)
	if err == nil {
		a.closers = append(a.closers, func() { _ = client.Close() })
	}
	return client, err
}

func (a *app) openTable(ctx context.Context) (*pgtable.Table, error) {
	url := cmp.Or(a.postgresURL, os.Getenv("POSTGRES_URL"))
	if url == "" {
		return nil, usagef("no database was given; set POSTGRES_URL or --postgres-url")
	}
	config, err := pgxpool.ParseConfig(url)
	if err != nil { // which may quote the password
		return nil, usagef("the database URL is malformed; write postgres://user:password@host:5432/database, and percent-encode any of @ : / ? # %% in the login")
	}
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, databaseTimeout)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	a.closers = append(a.closers, pool.Close)
	return pgtable.New(pool, a.table)
}

func (a *app) close() {
	for _, closer := range slices.Backward(a.closers) {
		closer()
	}
}

// completeQueues offers the work queues, where they can be listed.
func (a *app) completeQueues(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	if a.settle() == nil {
		if client, err := a.open(cmd.Context()); err == nil {
			status, _ := client.Status(cmd.Context())
			for _, queue := range status.Queues {
				names = append(names, safe(queue.Name))
			}
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
