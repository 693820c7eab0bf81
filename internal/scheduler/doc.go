// Package scheduler takes each message from a transport, through the router and the
// middlewares, to its settlement. RabbitMQ and millpondtest both drive it.
//
//	fetch ─ prepare ─ ready ─ turn ─ rate ─ slot ─ router, middlewares and batch ─ settle ─ ack
//
// Only an ordered queue has turns; see [sequencer]. For rates and batches, see [limiter] and [batcher].
//
// The middlewares only decide a [Delivery]'s fate. Its settler carries that out. For a held
// delivery, which is one from our own subscriber, it does so in the background once the router
// has given its verdict. Any other subscriber acks by itself, so for an observed delivery a
// copy is stored before the middlewares return.
package scheduler
