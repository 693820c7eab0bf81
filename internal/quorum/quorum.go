// Package quorum holds facts about RabbitMQ's quorum queues that several packages rely on.
package quorum

import "time"

// SafeAge is how old a quorum queue must be to survive a broker crash. A younger one can
// vanish, confirmed messages and all: the broker saves its name a full second after the declare.
const SafeAge = 1500 * time.Millisecond
