package scheduler

import "time"

// WaitInPlace has the subscription's retries, snoozes and put-offs hold up its queue, and not leave it.
func (s *Subscription) WaitInPlace() { s.inPlace.Store(true) }

func (d *Delivery) waitsInPlace() bool { return d.fate.copy != nil && d.fate.copy.wait.InPlace }

// beginWaitInPlace reports the delivery's fate, takes the record that a copy would have had, and returns the wait.
func (d *Delivery) beginWaitInPlace() time.Duration {
	d.report()
	c := d.fate.copy
	d.Record = c.record
	d.Record.Due = time.Now().Add(c.wait.Delay)
	return c.wait.Delay
}
