package chaos

import (
	"encoding/json"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/link"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

const (
	// lull is as long as any delay that a job asks for, so that duplicates get to do their harm.
	lull = 1500 * time.Millisecond
	// brokerHold outlasts the three minutes for which a tier may hold a due message after
	// finding its work queue down. Such a message is late, not lost.
	brokerHold = 200 * time.Second
)

// audit waits until every job is accounted for, or nothing has happened for giveUp. It then
// stops the workers and reports. The dead-letter queues are read at amqpURL.
func (r *run) audit(amqpURL string, giveUp time.Duration) Summary {
	channel := testenv.Channel(r.t, amqpURL)
	collect := func() Summary {
		for _, lane := range r.settings.Lanes {
			for {
				parked, found, err := channel.Get(topology.Scheme{}.DLQ(lane.Queue()).Name, true)
				if link.HasCode(err, amqp091.InternalError) {
					// The DLQ is electing a leader. What it holds counts as lost until it is read.
					channel = testenv.Channel(r.t, amqpURL)
					break
				}
				require.NoError(r.t, err)
				if !found {
					break
				}
				var job Job
				require.NoError(r.t, json.Unmarshal(parked.Body, &job))
				r.ledger.Parked(job.ID)
			}
		}
		r.readEffects()
		return r.ledger.Summary()
	}

	var last Summary
	lastChange := time.Now()
	for deadline := time.Now().Add(giveUp + 2*patience); time.Now().Before(deadline); time.Sleep(10 * poll) {
		now := collect()
		if now.Calls != last.Calls || len(now.Lost) != len(last.Lost) {
			last, lastChange = now, time.Now()
		} else if quiet := time.Since(lastChange); quiet > giveUp || quiet > lull && len(now.Lost) == 0 {
			break
		}
	}
	if len(last.Lost) > 0 {
		r.explainStall()
	}
	for _, w := range r.workers {
		w.stop(syscall.SIGTERM)
	}
	summary := collect()
	r.report(summary)
	return summary
}

// createEffects makes a table with no unique key, so that only the inbox keeps rows single.
func (r *run) createEffects() {
	r.withPostgres(func(conn *pgx.Conn) error {
		_, err := conn.Exec(r.t.Context(), "CREATE TABLE effects (job int NOT NULL)")
		return err
	})
}

func (r *run) readEffects() {
	r.withPostgres(func(conn *pgx.Conn) error {
		rows, _ := conn.Query(r.t.Context(), "SELECT job, count(*) FROM effects GROUP BY job") // ForEachRow returns the error.
		var id, count int
		_, err := pgx.ForEachRow(rows, []any{&id, &count}, func() error {
			r.ledger.Effects(id, count)
			return nil
		})
		return err
	})
}

func (r *run) withPostgres(use func(*pgx.Conn) error) {
	conn, err := pgx.Connect(r.t.Context(), r.postgresURL)
	require.NoError(r.t, err)
	defer conn.Close(r.t.Context())
	require.NoError(r.t, use(conn))
}

// explainStall tells a message that has stalled, in the broker or in a worker, from one that has gone.
func (r *run) explainStall() {
	if r.broker == nil {
		return
	}
	for line := range strings.Lines(r.broker.Ctl("list_queues", "name", "messages", "messages_ready", "consumers")) {
		if fields := strings.Fields(line); len(fields) < 4 || fields[1]+fields[3] != "00" {
			r.t.Log(fields)
		}
	}
	client, err := deadletter.Open(deadletter.Config{URL: r.broker.URL()})
	require.NoError(r.t, err)
	defer client.Close()
	for _, lane := range r.orderedLanes {
		keys, _, err := client.Order(lane.Queue()).List(r.t.Context(), 0)
		r.t.Logf("%s waits for %+v (error: %v)", lane.Queue(), slices.DeleteFunc(keys, func(key deadletter.BlockedKey) bool { return key.Parked }), err)
	}
	for _, w := range r.workers {
		r.t.Logf("the log of worker %d ends:\n%s", w.cmd.Process.Pid, w.logTail())
	}
}
