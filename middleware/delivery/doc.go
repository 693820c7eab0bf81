// Package delivery describes what becomes of a message: the [Outcome] that the hook hears,
// and the [Record] that travels with a waiting or parked copy.
//
// It also lets the middlewares run over a plain publisher, with [Topics] and [StampCauses].
package delivery
