package ticket

import "time"

// Backlog is a stretch of a key's tickets whose messages wait, nearly in order, in a queue that
// they have to themselves. A ticket in the stretch may also be elsewhere.
type Backlog struct {
	// Queue is which of the work queue's backlog queues it is, from 1.
	Queue int `json:"queue"`
	// From and To are the lowest and highest tickets to have been sent there. Front is about the lowest that is left.
	From  uint64 `json:"from"`
	Front uint64 `json:"front"`
	To    uint64 `json:"to"`
	// Largest is the size of its largest body.
	Largest int `json:"largest"`
	// Expires is when the broker will have sent the last of them back by itself.
	Expires time.Time `json:"expires"`
}
