package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/internal/brokerpolicy"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/topology"
)

const policiesUnchecked = "Broker policies were not checked; add --management-url."

func (a *app) readPolicies(ctx context.Context, vhost string, scope brokerpolicy.Scope) (*brokerpolicy.Survey, *management.Client, error) {
	api, err := management.New(a.config.ManagementURL, cmp.Or(a.config.URL, "amqp://"), amqp091.Config{Vhost: vhost})
	if err != nil {
		return nil, nil, err
	}
	survey, err := brokerpolicy.Read(ctx, api, scope)
	return survey, api, err
}

// checkPolicies returns a topology.PolicyError for any policy that harms the queues.
func (a *app) checkPolicies(ctx context.Context, vhost string, scope brokerpolicy.Scope) error {
	if a.config.ManagementURL == "" {
		fmt.Fprintln(a.stderr, policiesUnchecked)
		return nil
	}
	survey, _, err := a.readPolicies(ctx, vhost, scope)
	if err != nil {
		return err
	}
	if harm := survey.Harm(); harm != nil {
		return harm
	}
	return nil
}

// shield sets the shields of the work queues in always, and of whatever else is harmed. It
// then reports what they did not mend.
func (a *app) shield(ctx context.Context, vhost string, scope brokerpolicy.Scope, always []string) error {
	if a.config.ManagementURL == "" {
		return a.checkPolicies(ctx, vhost, scope)
	}
	survey, api, err := a.readPolicies(ctx, vhost, scope)
	if err != nil {
		return err
	}
	for _, shield := range survey.Shields(always...) {
		if err := api.SetPolicy(ctx, shield); errors.Is(err, management.ErrUnauthorized) {
			return fmt.Errorf("%w; setting a shield needs a login with the policymaker tag, and `millpond topology export` writes it for someone who has one", err)
		} else if err != nil {
			return err
		}
		fmt.Fprintf(a.stdout, "Policy %s is set, at priority %.0f.\n", safe(shield.Name), shield.Priority)
	}
	return a.checkPolicies(ctx, vhost, scope)
}

// shieldsToExport makes do without the management API, since the file may be for another broker.
func (a *app) shieldsToExport(ctx context.Context, vhost string, scope brokerpolicy.Scope, always []string) ([]topology.BrokerPolicy, error) {
	survey := brokerpolicy.Offline(scope)
	if a.config.ManagementURL != "" {
		switch read, _, err := a.readPolicies(ctx, vhost, scope); {
		case err == nil:
			survey = read
		case !errors.Is(err, management.ErrNotFound): // a vhost that is yet to be made has no policies
			fmt.Fprintf(a.stderr, "The shields keep no keys of the broker's policies, which could not be read: %s\n", safe(err.Error()))
		}
	}
	return survey.Shields(always...), ctx.Err()
}
