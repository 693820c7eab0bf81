// Package testenv gives tests real servers to run against.
//
// The shared servers are named by AMQP_URL, RABBITMQ_MANAGEMENT_URL, REDIS_URL and POSTGRES_URL,
// which scripts/servers exports. A test that needs a missing one is skipped, or fails if
// MILLPOND_REQUIRE_SERVERS=1. A test that kills or reconfigures a server starts a private one.
//
// Whatever a function creates is removed when the test ends.
package testenv
