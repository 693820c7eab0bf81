package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/spf13/cobra"

	"github.com/millpond-go/millpond/internal/brokerpolicy"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/queuespec"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

// planFlags say what a plan needs besides the tiers and DLQs.
type planFlags struct {
	priorities      []uint
	ladder, order   bool
	exits           []string
	allowUnroutable bool
	vhost           string
}

func (a *app) topologyCommand() *cobra.Command {
	var p planFlags
	cmd := group(&cobra.Command{
		Use:   "topology",
		Short: "Show, declare, check, export and remove the queues that a policy needs",
		Long: `Show, declare, check, export and remove the queues that a policy needs.

Give one --backoff for each schedule that a queue's handlers use, rules included. With none,
the default policy's is used. The work queue itself is yours, and is not in the plan.`,
	},
		a.printPlanCommand(&p, "text", &cobra.Command{
			Use: "plan QUEUE...", Short: "Print the queues that a policy needs",
			Example: "  millpond topology plan orders --backoff 5m,10m,15m\n  millpond topology plan orders --format mermaid",
		}),
		a.printPlanCommand(&p, "definitions", &cobra.Command{
			Use: "export QUEUE...", Short: "Write a definitions file, shields included, for someone who may declare",
			Example: "  millpond topology export orders --backoff 5m,10m --priority 5 --ladder > millpond.json\n  rabbitmqctl import_definitions millpond.json",
		}),
		a.applyCommand(&p), a.verifyCommand(&p), a.removeCommand(&p))
	flags := cmd.PersistentFlags()
	flags.StringVar(&p.vhost, "vhost", "", "the `VHOST` to work on (default that of the broker's URL, or /)")
	flags.UintSliceVar(&p.priorities, "priority", nil, "the `PRIORITIES` that messages have, besides 0")
	flags.BoolVar(&p.ladder, "ladder", false, "add the ladder and each QUEUE's exit, for jitter, retry.After, retry.Snooze and delayed publishes")
	flags.BoolVar(&p.order, "order", false, "add what each QUEUE needs for order by key: its command queue, and the ladder")
	flags.StringArrayVar(&p.exits, "exit", nil, "add the ladder and an exit for delayed publishes to `EXCHANGE:KEY`, or to :QUEUE; may be repeated")
	flags.BoolVar(&p.allowUnroutable, "allow-unroutable", false, "also add what each --exit needs for a publisher with AllowUnroutable")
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
		if err := queuespec.CheckName(queue); err != nil {
			return topology.Plan{}, usagef("QUEUE is %w", err)
		}
		plans = append(plans, scheme.Plan(queue, delays, priorities...))
		if p.order {
			plans = append(plans, layout.Of(scheme).Order(queue))
		}
		exits.Queues = append(exits.Queues, layout.Of(scheme).Exit(topology.Destination{RoutingKey: queue}))
	}
	for _, exit := range p.exits {
		exchange, key, ok := strings.Cut(exit, ":")
		if !ok || queuespec.CheckName(cmp.Or(exchange, key)) != nil {
			return topology.Plan{}, usagef("--exit is %q; write EXCHANGE:KEY, EXCHANGE: for an empty key, or :QUEUE", exit)
		}
		exits.Queues = append(exits.Queues, layout.Of(scheme).Exit(topology.Destination{Exchange: exchange, RoutingKey: key}))
		if p.allowUnroutable {
			exits = topology.Join(exits, layout.Of(scheme).ExitPlan(topology.Destination{Exchange: exchange, RoutingKey: key, AllowUnroutable: true}))
		}
	}
	if p.ladder || p.order || len(p.exits) > 0 {
		for _, priority := range priorities {
			plans = append(plans, layout.Of(scheme).Ladder(priority))
		}
		plans = append(plans, exits)
	}
	return topology.Join(plans...), nil
}

func (a *app) printPlanCommand(p *planFlags, format string, cmd *cobra.Command) *cobra.Command {
	formats := []string{"text", "mermaid", "definitions"}
	cmd.Args, cmd.ValidArgsFunction = cobra.MinimumNArgs(1), a.completeQueues
	cmd.Flags().StringVar(&format, "format", format, "one of "+strings.Join(formats, ", "))
	_ = cmd.RegisterFlagCompletionFunc("format", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp))
	cmd.RunE = func(cmd *cobra.Command, queues []string) error {
		plan, err := a.plan(p, queues)
		if err != nil {
			return err
		}
		switch format {
		case "text":
			return a.printPlan(plan)
		case "mermaid":
			_, err = fmt.Fprint(a.stdout, layout.Of(a.config.Scheme).Mermaid(plan, queues...))
			return err
		case "definitions":
			return a.printDefinitions(cmd.Context(), p, plan, queues)
		}
		return usagef("--format is %q; use one of %s", format, strings.Join(formats, ", "))
	}
	return cmd
}

func (a *app) printDefinitions(ctx context.Context, p *planFlags, plan topology.Plan, queues []string) error {
	vhost := p.vhost
	if vhost == "" {
		uri, err := link.ParseURL(cmp.Or(a.config.URL, "amqp://"))
		if err != nil {
			return usagef("%w; a malformed URL has no vhost, so mend it or give --vhost", err)
		}
		vhost = uri.Vhost
	}
	scope := a.scope(plan, queues)
	if len(plan.Exchanges) > 0 { // the ladder's
		queues = append(slices.Clone(queues), cmp.Or(a.config.Scheme.Prefix, "millpond"))
	}
	shields, err := a.shieldsToExport(ctx, vhost, scope, queues)
	if err != nil {
		return err
	}
	definitions, err := plan.Definitions(vhost, shields...)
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

func (a *app) applyCommand(p *planFlags) *cobra.Command {
	var shieldOnly bool
	cmd := &cobra.Command{
		Use: "apply QUEUE...", Short: "Declare what is missing, and shield it from harmful broker policies",
		Long: `Declare what is missing, and shield it from harmful broker policies.

A shield is a policy of higher priority for Millpond's queues alone, which keeps the harmless
keys of the one that it outranks. Setting it needs the management API and the policymaker tag.
No queue, and no policy of yours, is changed or deleted.`,
		Example: "  millpond topology apply orders --backoff 5m,10m,15m\n  millpond topology apply orders --shield-only",
		Args:    cobra.MinimumNArgs(1), ValidArgsFunction: a.completeQueues,
		RunE: func(cmd *cobra.Command, queues []string) error {
			plan, err := a.plan(p, queues)
			switch {
			case err != nil:
				return err
			case shieldOnly && a.config.ManagementURL == "":
				return usagef("a shield is set through the management API; set RABBITMQ_MANAGEMENT_URL or --management-url")
			case shieldOnly:
				return a.shield(cmd.Context(), p.vhost, a.scope(plan, queues), queues)
			case a.config.URL == "":
				return errNoBroker
			}
			// The shields come first, so that no new queue spends a moment without one.
			shieldErr := a.shield(cmd.Context(), p.vhost, a.scope(plan, queues), nil)
			return errors.Join(a.usePlan(cmd.Context(), p.vhost, plan, topology.DeclareAndAge, "are in place"), shieldErr)
		},
	}
	cmd.Flags().BoolVar(&shieldOnly, "shield-only", false, "declare nothing, and set each QUEUE's shields even if nothing harms it yet")
	return cmd
}

func (a *app) verifyCommand(p *planFlags) *cobra.Command {
	return &cobra.Command{
		Use: "verify QUEUE...", Short: "Report what is missing, has other arguments or is under a harmful broker policy",
		Example: "  millpond topology verify orders --backoff 5m,10m,15m",
		Args:    cobra.MinimumNArgs(1), ValidArgsFunction: a.completeQueues,
		RunE: func(cmd *cobra.Command, queues []string) error {
			plan, err := a.plan(p, queues)
			if err != nil {
				return err
			}
			return a.usePlan(cmd.Context(), p.vhost, plan, func(conn *amqp091.Connection, plan topology.Plan) error {
				return errors.Join(topology.Verify(conn, plan), a.checkPolicies(cmd.Context(), p.vhost, a.scope(plan, queues)))
			}, "are as planned")
		},
	}
}

func (a *app) scope(plan topology.Plan, queues []string) brokerpolicy.Scope {
	return brokerpolicy.Scope{Scheme: a.config.Scheme, WorkQueues: queues, Planned: plan.Queues}
}

func (a *app) usePlan(ctx context.Context, vhost string, plan topology.Plan, use func(*amqp091.Connection, topology.Plan) error, outcome string) error {
	if a.config.URL == "" {
		return errNoBroker
	}
	l, err := link.Open(link.Config{URLs: []string{a.config.URL}, AMQP: amqp091.Config{Vhost: vhost}}, "topology")
	if err != nil {
		return err
	}
	defer l.Close()
	conn, err := l.Conn(ctx)
	if err == nil {
		err = link.Do(ctx, func() error { return use(conn, plan) })
	}
	if err == nil {
		_, err = fmt.Fprintf(a.stdout, "%d queues and %d exchanges %s.\n", len(plan.Queues), len(plan.Exchanges), outcome)
	}
	return err
}
