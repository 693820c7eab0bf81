package deadletter

// PublishBlocked reports that the broker is holding back this client's publishes for lack
// of memory or disk. A replay then waits, for up to a minute.
func (c *Client) PublishBlocked() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.broker != nil && c.broker.writes.Alarmed()
}
