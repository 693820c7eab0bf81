package health

import "errors"

// ErrQueuePaused is the reason for [Paused] when an operator has paused the queue for every instance.
var ErrQueuePaused = errors.New("the queue is paused for every instance, until `millpond resume`")
