// Package millpond gives Watermill handlers on RabbitMQ delayed retries, deduplication and a
// dead-letter queue, and loses no message in doing so.
//
// A [Pond] holds the connections and the policies. Its middleware nests, from the outside in,
//
//	poison(retry(brake(limit(dedup(timeout(handler))))))
//
// so the timeout covers one call of the handler, dedup releases a failed message's key, the
// limit keeps calls to a rate, the brake spares their retries during an outage, retry sends a
// failed message to wait in the broker, and poison parks what retry gives up on. Each but the
// timeout is a package under middleware/ that also works alone. Beside them, package order
// keeps each key's messages in order, and package batch hands a handler many in one call.
//
// A delivery is acked only once it was handled and its outputs published or parked, is a
// duplicate of a handled one, has a copy that the broker confirmed and routed, was cancelled
// with [Pond.Cancel], or was given up by a policy that says so.
package millpond
