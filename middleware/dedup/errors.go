package dedup

import "errors"

// These are the causes that the outcome hook hears of. All but [ErrMaxHold] spend no retry.
var (
	// ErrInFlight means that a message with the same key is being handled elsewhere.
	ErrInFlight = errors.New("a duplicate of this message is being handled")
	// ErrUnavailable means that the store or the inbox gave no answer.
	ErrUnavailable = errors.New("dedup store unavailable")
	// ErrLeaseLost is the cause of a handler's context when its claim is gone, or about to be.
	ErrLeaseLost = errors.New("dedup lease lost")
	// ErrMaxHold is the cause of a handler's context when it has run for Config.MaxHold.
	ErrMaxHold = errors.New("the handler ran for longer than Dedup.MaxHold")
)
