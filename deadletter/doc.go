// Package deadletter shows what is waiting and what is parked, and replays, purges,
// exports and imports parked messages. The CLI and the web console are built on it.
//
// A [Client] reports [Client.Status] and gives a [Source] for each work queue's dead
// letters. They may be in its DLQ, in a [Store] such as a Postgres table, or in a queue that
// the broker or Watermill's PoisonQueue fills.
//
// AMQP cannot peek. To look at a queue is to take its messages without acking them, and then
// let go. So one caller reads a queue at a time, and an answer that may lack messages comes
// with [ErrPartial]. Letting go counts toward a quorum queue's delivery limit: a message that
// could be nearing it is replaced by a confirmed copy, which has the same ID.
package deadletter
