// Package integration tests a whole pond on a real broker.
package integration
