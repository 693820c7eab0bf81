package rabbitmq

import (
	"context"
	"fmt"
	"strings"
	"sync"

	"github.com/millpond-go/millpond/internal/brokerpolicy"
	"github.com/millpond-go/millpond/internal/keepalive"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/topology"
)

// policyGuard defends a client's queues against the broker's policies.
type policyGuard struct {
	client  *Client
	monitor *brokerpolicy.Monitor // nil with no management API
	keeper  *queueKeeper
	running sync.WaitGroup
}

// startPolicyGuard starts a guard that runs until the client is closed.
func (c *Client) startPolicyGuard() error {
	g := &policyGuard{client: c, keeper: newQueueKeeper(c)}
	c.policies = g
	if strings.TrimSpace(c.config.ManagementURL) == "" {
		c.config.Logger.Info("broker policies are unchecked, and one with message-ttl, expires or drop-head can lose messages; set ManagementURL to have them checked",
			"vhost", c.control.VHost())
	} else {
		api, err := management.New(c.config.ManagementURL, c.config.Connection.AmqpURI, c.dial.AMQP)
		if err != nil {
			return err
		}
		g.monitor = &brokerpolicy.Monitor{API: api, Scheme: c.config.Scheme, Logger: c.config.Logger}
		if err := g.monitor.Start(c.openCtx); err != nil {
			return fmt.Errorf("check broker policies: %w", err)
		}
	}
	g.running.Go(g.run)
	return nil
}

func (g *policyGuard) run() {
	defer g.keeper.renewer.Close()
	for scheduler.Sleep(g.client.openCtx, keepalive.Interval) == nil {
		g.round(g.client.openCtx)
	}
}

func (g *policyGuard) round(ctx context.Context) {
	if g.monitor != nil && g.monitor.Check(ctx) {
		g.keeper.renewer.Close()
	} else {
		g.keeper.renew(ctx)
	}
	if unused := g.keeper.forgetUnused(ctx); g.monitor != nil {
		g.monitor.Forget(unused...)
	}
}

// admit returns a [topology.PolicyError] if a policy harms the queues of a work queue that is new to the client.
func (g *policyGuard) admit(workQueue string, queues []topology.Queue) error {
	if g.monitor != nil {
		if err := g.monitor.Admit(g.client.openCtx, workQueue, queues); err != nil {
			return err
		}
	}
	g.keeper.add(workQueue, queues...)
	return nil
}

// latest returns the broker's policies, or nil if they are unknown.
func (g *policyGuard) latest() *brokerpolicy.Survey {
	if g.monitor == nil {
		return nil
	}
	return g.monitor.Latest()
}

// close follows the end of the client's openCtx.
func (g *policyGuard) close() { g.running.Wait() }
