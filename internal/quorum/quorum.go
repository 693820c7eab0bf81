// Package quorum holds facts about RabbitMQ's quorum queues that several packages rely on.
package quorum

import "time"

// SafeAge is how old a quorum queue must be to survive a broker crash. A younger one can
// vanish, confirmed messages and all.
const SafeAge = time.Second
