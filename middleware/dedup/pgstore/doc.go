// Package pgstore keeps dedup keys in PostgreSQL.
//
// A [Store] holds claims under a lease, as any other dedup store does. An [Inbox] commits
// the key in the handler's own transaction, so that the handler's writes happen exactly once.
//
// Neither creates its table by itself: call CreateTable, or give the result of SQL to your
// migration tool. Both delete expired keys as they are used, and need no closing.
package pgstore
