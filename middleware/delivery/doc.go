// Package delivery is where the middlewares meet a transport.
//
// A transport wraps each message it hands out in a [Delivery], backed by its own
// [Broker]. A middleware built with [Wrap] gets that Delivery, and through it delays,
// parks or drops the message and learns what finally became of it.
//
// Handlers seldom need this package. It is for writing a transport or a middleware,
// and for running the middlewares over a plain publisher with [Topics].
package delivery
