package ticket

import "time"

// Command is what an operator's tool sends, through the broker, to the instance that owns a queue.
type Command struct {
	// GiveUp has, by key, the tickets of messages that will not come back.
	GiveUp map[string][]string `json:"give_up,omitzero"`
	// List asks for up to this many blocked keys, oldest first: those in Keys, or else any.
	List int      `json:"list,omitzero"`
	Keys []string `json:"keys,omitzero"`
}

// Answer is the owner's reply to a [Command].
type Answer struct {
	// Total is how many keys are blocked.
	Total   int       `json:"total"`
	Blocked []Blocked `json:"blocked"`
}

// Blocked is one key whose messages wait.
type Blocked struct {
	Key   string    `json:"key"`
	Since time.Time `json:"since"`
	Error string    `json:"error"`
	// First is the ticket of the message that the others wait for.
	First  string    `json:"first"`
	Behind int       `json:"behind"`
	Parked bool      `json:"parked"`
	Due    time.Time `json:"due,omitzero"`
}
