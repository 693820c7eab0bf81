package rabbitmq

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/millpond-go/millpond/internal/brokerpolicy"
	"github.com/millpond-go/millpond/internal/keepalive"
	"github.com/millpond-go/millpond/internal/management"
	"github.com/millpond-go/millpond/topology"
)

// policyGuard defends a client's queues against the broker's policies.
type policyGuard struct {
	client  *Client
	monitor *brokerpolicy.Monitor // nil with no management API
	keeper  *keepalive.Keeper
	running sync.WaitGroup
}

// startPolicyGuard starts a guard that runs until the client's life ends.
func (c *Client) startPolicyGuard() error {
	g := &policyGuard{client: c, keeper: keepalive.New(c.dial)}
	c.policies = g
	if strings.TrimSpace(c.config.ManagementURL) != "" {
		api, err := management.New(c.config.ManagementURL, c.config.Connection.AmqpURI, c.dial.AMQP)
		if err != nil {
			return err
		}
		g.monitor = &brokerpolicy.Monitor{API: api, Scheme: c.config.Scheme, Logger: c.config.Logger}
		if err := g.monitor.Start(c.life); err != nil {
			return fmt.Errorf("check broker policies: %w", err)
		}
	}
	g.running.Go(g.run)
	return nil
}

func (g *policyGuard) run() {
	c := g.client
	for first := true; sleep(c.life, keepalive.Interval) == nil; first = false {
		if first && g.monitor == nil {
			c.config.Logger.Info("broker policies are unchecked, and one with message-ttl, expires or drop-head can lose messages; set ManagementURL to have them checked")
		}
		safe := g.monitor != nil && g.monitor.Check(c.life)
		if !safe && !c.publish.Alarmed() { // under an alarm, a parked message could not be copied
			g.keeper.Add(g.sharedQueues()...)
			g.keeper.Renew(c.life)
		}
	}
}

// sharedQueues are the ladder's queues that the client has used, and with them the catch-all.
func (g *policyGuard) sharedQueues() (queues []topology.Queue) {
	scheme, declared := g.client.config.Scheme, &g.client.declarer.knownQueues
	ladder := scheme.Ladder(0).Queues
	prefix := cmp.Or(scheme.Prefix, "millpond") + ".delay."
	declared.mu.Lock()
	defer declared.mu.Unlock()
	for name := range declared.byName {
		if i := slices.IndexFunc(ladder, func(q topology.Queue) bool { return q.Name == name }); i >= 0 {
			queues = append(queues, ladder[i])
		} else if strings.HasPrefix(name, prefix) {
			queues = append(queues, topology.Queue{Name: name})
		}
	}
	if queues != nil {
		queues = append(queues, scheme.CatchAll())
	}
	return queues
}

// admit returns a [topology.PolicyError] if a policy harms the queues of a work queue that is new to the client.
func (g *policyGuard) admit(workQueue string, queues []topology.Queue) error {
	if g.monitor != nil {
		if err := g.monitor.Admit(g.client.life, workQueue, queues); err != nil {
			return err
		}
	}
	g.keeper.Add(queues...)
	return nil
}

// close follows the end of the client's life.
func (g *policyGuard) close() {
	g.keeper.Close()
	g.running.Wait()
}
