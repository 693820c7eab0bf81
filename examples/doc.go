// Package examples holds small programs that use Millpond, and the tests that run them.
//
// Most have real durations, which -speed divides, and run until Ctrl-C. From the
// repository's root, this starts one on throwaway servers:
//
//	scripts/servers run -- go run ./examples/uploads -speed 600
//
// The programs are:
//
//	demo         a retry, a duplicate and a parked message, narrated; needs no server
//	walkthrough  the billing service of docs/walkthrough.md
//	uploads      fixed delays on an existing priority queue
//	recovery     capped backoff on a topic exchange, then reject, requeue or republish
//	scheduled    delayed publishing
//	workclasses  two policies on one router, an error tracker, and a dead-letter table
//	indexing     a producer that hears of every refusal, with dedup and order by document in Redis
//	ledger       accounts whose entries keep their order, and are booked exactly once in Postgres
//	stockmoves   batches that are written to Postgres with one statement, each move exactly once
//	tenants      a rate for each tenant, which all instances share through Redis
//	cqrs         policies for command, event and group processors
//	requestreply one answer to each request, through retries and timeouts
//	outbox       the Postgres inbox with Watermill's forwarder; a module of its own
package examples
