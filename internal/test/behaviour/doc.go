// Package behaviour holds the tests that both transports must pass: RabbitMQ in real time,
// and millpondtest under testing/synctest.
package behaviour
