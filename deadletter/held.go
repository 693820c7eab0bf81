package deadletter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/topology"
)

const (
	heldPoll = 250 * time.Millisecond
	// The broker's counts are up to five seconds old, so a shorter pause shows nothing.
	heldIdleLimit = 12 * time.Second
)

var errHeldUnseen = errors.New("AMQP shows no held messages; give the management API's URL")

// HeldExit is one of the ladder's exit queues, with messages that are due and cannot be delivered.
type HeldExit struct {
	Name string
	// They are bound for Exchange or, if that is empty, for Queue.
	Exchange, Queue string
	// Messages is some seconds old.
	Messages int
}

// Held lists the exits that hold messages. It needs the management API, with its statistics on.
func (c *Client) Held(ctx context.Context) ([]HeldExit, error) {
	if c.management == nil {
		return nil, errHeldUnseen
	}
	for deadline := time.Now().Add(heldIdleLimit); ; {
		exits, uncounted, err := c.listHeld(ctx)
		switch {
		case err != nil || uncounted == "":
			return exits, err
		case time.Now().After(deadline):
			return nil, fmt.Errorf("the management API has no count for queue %q; see that it has a leader, and that statistics are on", uncounted)
		}
		if err := pause(ctx); err != nil { // a new queue is not counted at once
			return nil, err
		}
	}
}

func (c *Client) listHeld(ctx context.Context) (exits []HeldExit, uncounted string, err error) {
	queues, err := c.management.Queues(ctx)
	for _, q := range queues {
		switch {
		case !strings.HasPrefix(q.Name, c.CatchAll()+".delay.to-"):
		case q.Held == nil:
			uncounted = q.Name
		case *q.Held > 0:
			exit := HeldExit{Name: q.Name, Messages: *q.Held}
			exit.Exchange, _ = q.Arguments["x-dead-letter-exchange"].(string)
			exit.Queue, _ = q.Arguments["x-dead-letter-routing-key"].(string)
			exits = append(exits, exit)
		}
	}
	return exits, uncounted, err
}

// ParkHeld moves the messages that these exits hold for want of a queue to the catch-all, from
// where a replay sends each to its destination. Those that were only stuck behind them are
// delivered. It returns how many the catch-all gained, and an error if any are still held.
//
// The management login needs the policymaker tag, since policies are set while this runs.
// Any that a killed run left are removed first.
func (c *Client) ParkHeld(ctx context.Context, exits []HeldExit) (parked int, err error) {
	if c.management == nil {
		return 0, errHeldUnseen
	}
	d := &detour{client: c}
	if d.policies, err = d.removePolicies(ctx); err != nil || len(exits) == 0 {
		return 0, err
	}
	conn, err := c.conn(ctx)
	if err != nil {
		return 0, err
	}
	catchAll := topology.Plan{Queues: []topology.Queue{c.config.Scheme.CatchAll()}}
	if err := link.Do(ctx, func() error { return topology.DeclareAndAge(conn, catchAll) }); err != nil {
		return 0, err
	}
	before, err := depthOf(conn, c.config.Scheme.CatchAll().Name)
	if err != nil {
		return 0, err
	}
	d.conn = conn
	if err = d.open(ctx, exits); err == nil {
		err = c.awaitParked(ctx, d, exits)
	}
	err = errors.Join(err, d.close(ctx))
	after, countErr := depthOf(conn, c.config.Scheme.CatchAll().Name)
	return max(after-before, 0), errors.Join(err, countErr)
}

func (c *Client) awaitParked(ctx context.Context, d *detour, exits []HeldExit) error {
	for lastCount, changed := 0, time.Now(); ; {
		if err := d.emptyStandIns(ctx); err != nil {
			return err
		}
		held, err := c.Held(ctx)
		if err != nil {
			return err
		}
		held = slices.DeleteFunc(held, func(h HeldExit) bool {
			return !slices.ContainsFunc(exits, func(e HeldExit) bool { return e.Name == h.Name })
		})
		count := 0
		for _, exit := range held {
			count += exit.Messages
		}
		switch {
		case count == 0:
			return nil
		case count != lastCount:
			lastCount, changed = count, time.Now()
		case time.Since(changed) > heldIdleLimit:
			return fmt.Errorf("%d are still held, in %q among others: their queue is full or down, or their exchange leads only to other exchanges", count, held[0].Name)
		}
		if err := pause(ctx); err != nil {
			return err
		}
	}
}

func pause(ctx context.Context) error {
	select {
	case <-time.After(heldPoll):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
