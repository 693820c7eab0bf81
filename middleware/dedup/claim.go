package dedup

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
	"uuid"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/internal/scheduler"
)

const (
	// aheadLease is the lease of a call that has yet to get a slot, so that a crash hardly delays it.
	aheadLease = time.Second
	// Such calls are expected to be quick. One that has run this long gets a whole lease.
	wholeLeaseAfter = 50 * time.Millisecond
)

// claim is one call's hold on a key.
type claim struct {
	*deduplicator
	key, owner string
	checksum   uint64 // of the message that the key was made of, if that was ahead
	state      State  // empty until the store has answered
	delivery   *scheduler.Delivery
	values     context.Context // the handler's

	// The renewing timer owns these once the call has started.
	sent    time.Time
	lease   time.Duration
	started time.Time

	mu      sync.Mutex
	timer   *time.Timer
	decided bool
}

// Prepare implements scheduler.Preparer. A call that it leaves with no claim makes its own.
func (dd *deduplicator) Prepare(deliveries []*scheduler.Delivery, messages []*message.Message, ahead bool) {
	owner, lease := uuid.New().String(), dd.Lease
	if ahead {
		lease = min(lease, aheadLease)
	}
	keys, claims := make([]string, 0, len(messages)), make([]*claim, 0, len(messages))
	seen := make(map[string]struct{}, len(messages))
	for i, d := range deliveries {
		key, _ := dd.Key.of(d, messages[i])
		if _, repeated := seen[key]; key != "" && !repeated {
			c := &claim{deduplicator: dd, key: key, owner: owner, lease: lease, checksum: checksum(messages[i]), values: context.Background()}
			seen[key], d.Prepared = struct{}{}, c
			keys, claims = append(keys, key), append(claims, c)
		}
	}
	if len(keys) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), dd.claimTimeout())
	defer cancel()
	sent := time.Now()
	if states, err := dd.batches.ClaimAll(ctx, keys, owner, lease); err == nil && len(states) == len(keys) {
		for i, c := range claims {
			c.state, c.sent = states[i], sent
		}
	}
}

// claimTimeout leaves time to use a claim or renewal, or to try again.
func (dd *deduplicator) claimTimeout() time.Duration { return min(storeTimeout, dd.Lease/3) }

// Discard implements scheduler.Prepared.
func (c *claim) Discard(d *scheduler.Delivery) {
	if c.state == Claimed || c.state == "" {
		c.delivery = d
		c.releases.add(c)
	}
}

// isFresh reports that the call can start on the answer that the claim has.
func (c *claim) isFresh() bool {
	return c.state == Committed || c.state == Claimed && time.Since(c.sent) < c.lease/3
}

func (c *claim) take() error {
	err := c.send()
	if err == nil && c.state == InFlight { // perhaps by a call of ours that has just ended
		c.commits.flush()
		c.releases.flush()
		err = c.send()
	}
	return err
}

func (c *claim) send() (err error) {
	ctx, cancel := storeContext(c.values, c.claimTimeout())
	defer cancel()
	c.sent, c.lease = time.Now(), c.Lease
	if c.state, err = c.Store.Claim(ctx, c.key, c.owner, c.Lease); err != nil {
		c.state = ""
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return nil
}

func (c *claim) storeTakesOtherKeys(refusal error) bool {
	if errors.Is(refusal, context.DeadlineExceeded) {
		return false
	}
	ctx, cancel := storeContext(c.values, c.claimTimeout())
	defer cancel()
	_, err := c.Store.Claim(ctx, uuid.New().String(), c.owner, minLease)
	return err == nil
}

// keepAlive renews the claim when a third of its lease has passed, until it is committed or released.
func (c *claim) keepAlive() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.started = time.Now()
	wait := min(c.lease/3-c.started.Sub(c.sent), c.MaxHold)
	if c.lease < c.Lease {
		wait = min(wait, wholeLeaseAfter)
	}
	c.timer = time.AfterFunc(wait, c.renew)
}

// renew goes on trying after it has cancelled the handler, which may be slow to stop.
func (c *claim) renew() {
	if time.Since(c.started) >= c.MaxHold {
		c.cancelCall(ErrMaxHold)
		return
	}
	// The last sixth is the time that the handler has to stop before another may start.
	expiry := time.AfterFunc(c.lease-c.lease/6-time.Since(c.sent), func() {
		if c.WhenDown != FailOpen {
			c.cancelCall(fmt.Errorf("%w: the store did not renew it in time", ErrLeaseLost))
		}
	})
	defer expiry.Stop()
	ctx, cancel := storeContext(c.values, c.claimTimeout())
	defer cancel()
	sent, pause := time.Now(), c.Lease/3
	switch held, err := c.Store.Renew(ctx, c.key, c.owner, c.Lease); {
	case err != nil:
		pause = c.lease / 30
	case held:
		c.sent, c.lease = sent, c.Lease
	default:
		c.cancelCall(ErrLeaseLost)
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.timer != nil {
		c.timer.Reset(min(pause-time.Since(sent), c.MaxHold-time.Since(c.started)))
	}
}

func (c *claim) cancelCall(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.decided {
		c.delivery.Cancel(cause)
	}
}

func (c *claim) stopRenewing() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.timer != nil {
		c.timer.Stop()
		c.timer = nil
	}
}

// Decide implements scheduler.Decider.
func (c *claim) Decide(d *scheduler.Delivery, err error) error {
	c.mu.Lock()
	c.decided = true
	c.mu.Unlock()
	if err == nil && !d.Resolved() {
		c.commits.add(c)
		return nil
	}
	c.releases.add(c)
	if err = explain(c.values, err); errors.Is(err, ErrLeaseLost) {
		return d.PutOff(err)
	}
	return err
}
