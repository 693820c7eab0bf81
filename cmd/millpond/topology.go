package main

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

// planFlags say what a plan needs besides the tiers and DLQs.
type planFlags struct {
	priorities []uint
	ladder     bool
	exits      []string
}

func (a *app) topologyCommand() *cobra.Command {
	var p planFlags
	cmd := group(&cobra.Command{
		Use:   "topology",
		Short: "Show, declare, check and export the queues that a policy needs",
		Long: `Show, declare, check and export the queues that a policy needs.

Give one --backoff for each schedule that a queue's handlers use, rules included. With none,
the default policy's is used. The work queue itself is yours, and is not in the plan.`,
	},
		a.printPlanCommand(&p, "text", &cobra.Command{
			Use: "plan QUEUE...", Short: "Print the queues that a policy needs",
			Example: "  millpond topology plan orders --backoff 5m,10m,15m\n  millpond topology plan orders --format mermaid",
		}),
		a.printPlanCommand(&p, "definitions", &cobra.Command{
			Use: "export QUEUE...", Short: "Write a definitions file for someone who may declare",
			Example: "  millpond topology export orders --backoff 5m,10m --priority 5 --ladder > millpond.json\n  rabbitmqctl import_definitions millpond.json",
		}),
		a.usePlanCommand(&p, topology.Declare, "are in place", &cobra.Command{
			Use: "apply QUEUE...", Short: "Declare what is missing; never change or delete anything",
			Example: "  millpond topology apply orders --backoff 5m,10m,15m",
		}),
		a.usePlanCommand(&p, topology.Verify, "are as planned", &cobra.Command{
			Use: "verify QUEUE...", Short: "Report what is missing or has other arguments",
			Example: "  millpond topology verify orders --backoff 5m,10m,15m",
		}))
	flags := cmd.PersistentFlags()
	flags.UintSliceVar(&p.priorities, "priority", nil, "the `PRIORITIES` that messages have, besides 0")
	flags.BoolVar(&p.ladder, "ladder", false, "add the ladder and each QUEUE's exit, for jitter, retry.After, retry.Snooze and delayed publishes")
	flags.StringArrayVar(&p.exits, "exit", nil, "add the ladder and an exit for delayed publishes to `EXCHANGE:KEY`, or to :QUEUE; may be repeated")
	return cmd
}

func (a *app) plan(p *planFlags, queues []string) (topology.Plan, error) {
	scheme, delays := a.config.Scheme, a.config.Delays
	if len(a.backoffs) == 0 {
		delays = retry.Config{}.Tiers()
	}
	priorities := []uint8{0}
	for _, priority := range p.priorities {
		if priority > math.MaxUint8 {
			return topology.Plan{}, usagef("--priority is %d; use 0 to 255", priority)
		}
		priorities = append(priorities, uint8(priority))
	}
	var plans []topology.Plan
	var exits topology.Plan
	for _, queue := range queues {
		if err := topology.CheckName(queue); err != nil {
			return topology.Plan{}, usagef("QUEUE is %w", err)
		}
		plans = append(plans, scheme.Plan(queue, delays, priorities...))
		exits.Queues = append(exits.Queues, scheme.Exit(topology.Destination{RoutingKey: queue}))
	}
	for _, exit := range p.exits {
		exchange, key, ok := strings.Cut(exit, ":")
		if !ok || topology.CheckName(cmp.Or(exchange, key)) != nil {
			return topology.Plan{}, usagef("--exit is %q; write EXCHANGE:KEY, EXCHANGE: for an empty key, or :QUEUE", exit)
		}
		exits.Queues = append(exits.Queues, scheme.Exit(topology.Destination{Exchange: exchange, RoutingKey: key}))
	}
	if p.ladder || len(p.exits) > 0 {
		for _, priority := range priorities {
			plans = append(plans, scheme.Ladder(priority))
		}
		plans = append(plans, exits)
	}
	return topology.Join(plans...), nil
}

func (a *app) printPlanCommand(p *planFlags, format string, cmd *cobra.Command) *cobra.Command {
	var vhost string
	formats := []string{"text", "mermaid", "definitions"}
	cmd.Args, cmd.ValidArgsFunction = cobra.MinimumNArgs(1), a.completeQueues
	cmd.Flags().StringVar(&format, "format", format, "one of "+strings.Join(formats, ", "))
	cmd.Flags().StringVar(&vhost, "vhost", "", "the `VHOST` of the definitions (default that of the broker's URL, or /)")
	_ = cmd.RegisterFlagCompletionFunc("format", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp))
	cmd.RunE = func(_ *cobra.Command, queues []string) error {
		plan, err := a.plan(p, queues)
		if err != nil {
			return err
		}
		switch format {
		case "text":
			return a.printPlan(plan)
		case "mermaid":
			_, err = fmt.Fprint(a.stdout, a.config.Scheme.Mermaid(plan, queues...))
			return err
		case "definitions":
			return a.printDefinitions(plan, vhost)
		}
		return usagef("--format is %q; use one of %s", format, strings.Join(formats, ", "))
	}
	return cmd
}

func (a *app) printDefinitions(plan topology.Plan, vhost string) error {
	if vhost == "" {
		uri, err := amqp091.ParseURI(cmp.Or(a.config.URL, "amqp://"))
		if err != nil { // which may quote the password
			return usagef("the broker URL is malformed, so its vhost is unknown; mend it, or give --vhost")
		}
		vhost = uri.Vhost
	}
	definitions, err := plan.Definitions(vhost)
	if err == nil {
		_, err = safeJSON{a.stdout}.Write(append(definitions, '\n'))
	}
	return err
}

func (a *app) printPlan(plan topology.Plan) error {
	table := newTable(a.stdout)
	describe := func(kind, name string, arguments amqp091.Table, bindings []topology.Binding) {
		fmt.Fprintf(table, "%s %s\n", kind, safe(name))
		for _, key := range slices.Sorted(maps.Keys(arguments)) {
			fmt.Fprintf(table, "  %s\t%#v\n", key, arguments[key])
		}
		for _, b := range bindings {
			fmt.Fprintf(table, "  bound to\t%q\n", b.Source)
		}
	}
	for _, e := range plan.Exchanges {
		describe(e.Kind+" exchange", e.Name, e.Arguments, e.Bindings)
	}
	for _, q := range plan.Queues {
		describe("queue", q.Name, q.Arguments, q.Bindings)
	}
	return table.Flush()
}

func (a *app) usePlanCommand(p *planFlags, use func(*amqp091.Connection, topology.Plan) error, outcome string, cmd *cobra.Command) *cobra.Command {
	cmd.Args, cmd.ValidArgsFunction = cobra.MinimumNArgs(1), a.completeQueues
	cmd.RunE = func(cmd *cobra.Command, queues []string) error {
		plan, err := a.plan(p, queues)
		if err != nil {
			return err
		}
		if a.config.URL == "" {
			return errNoBroker
		}
		l, err := link.Open(link.Config{URLs: []string{a.config.URL}}, "topology")
		if err != nil {
			return err
		}
		defer l.Close()
		conn, err := l.Conn(cmd.Context())
		if err == nil {
			err = link.Do(cmd.Context(), func() error { return use(conn, plan) })
		}
		if err == nil {
			_, err = fmt.Fprintf(a.stdout, "%d queues and %d exchanges %s.\n", len(plan.Queues), len(plan.Exchanges), outcome)
		}
		return err
	}
	return cmd
}
