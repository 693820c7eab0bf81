package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/internal/scheduler"
	"github.com/millpond-go/millpond/middleware/delivery"
)

// The management API tells that a DLQ has no delivery limit, which spares a look its copies.
var managementURL = os.Getenv("RABBITMQ_MANAGEMENT_URL")

func newParked(n int) (queue string, remove func()) {
	queue, remove = newQueue()
	messages := newMessages(n, 256)
	for i, msg := range messages {
		cause := fmt.Errorf("%s for order %d", []string{"timeout", "card declined", "no stock"}[i%3], i)
		record := delivery.Record{Queue: queue, Retries: 5, Handler: "billing", Reason: cause.Error(), Parked: time.Now()}
		scheduler.WithRecord(msg, scheduler.WithFailure(record, cause))
	}
	fill(scheme.DLQ(queue).Name, messages)
	return queue, remove
}

func openDeadLetters() *deadletter.Client {
	return must(deadletter.Open(deadletter.Config{URL: direct.amqp, ManagementURL: managementURL}))
}

func replays(name string, messages int, replay func(queue string)) contender {
	return contender{name, func() result {
		n := scaled(messages)
		queue, remove := newParked(n)
		defer remove()
		defer await(func() bool { return depth(queue) == n })
		return timed(n, func() { replay(queue) })
	}}
}

func ourReplay(queue string) {
	client := openDeadLetters()
	defer client.Close()
	must(client.Source(queue).Replay(background, deadletter.Filter{}, deadletter.ReplayOptions{}))
}

func replayLoop(queue string) {
	conn := direct.dial()
	defer conn.Close()
	ch := confirming(conn)
	for {
		d, found, err := ch.Get(scheme.DLQ(queue).Name, false)
		if check(err); !found {
			return
		}
		publishConfirmed(ch, queue, d.Headers, d.Body)
		check(d.Ack(false))
	}
}

// commands times each CLI command once, as a process, in an order that leaves the next one its messages.
func commands(parked int) func() {
	return func() {
		dir := must(os.MkdirTemp("", "bench"))
		defer os.RemoveAll(dir)
		cli, file := filepath.Join(dir, "millpond"), filepath.Join(dir, "export.jsonl")
		check(exec.Command("go", "build", "-o", cli, "github.com/millpond-go/millpond/cmd/millpond").Run())
		queue, remove := newParked(scaled(parked))
		defer remove()
		for _, line := range []string{
			"status QUEUE", "topology verify QUEUE --backoff 1s", "dlq list QUEUE --limit 50", "dlq show QUEUE ID", "dlq summary QUEUE",
			"dlq list QUEUE --json", "dlq export QUEUE -o FILE", "dlq purge QUEUE --all --yes", "dlq import QUEUE FILE", "dlq replay QUEUE --all --yes",
		} {
			id := ""
			if strings.HasSuffix(line, " ID") {
				id = firstID(queue)
			}
			command := exec.Command(cli, strings.Fields(strings.NewReplacer("QUEUE", queue, "FILE", file, "ID", id).Replace(line))...)
			var complaint strings.Builder
			command.Stderr = &complaint
			began := time.Now()
			if err := command.Run(); err != nil {
				panic(fmt.Sprint(line, ": ", err, ": ", complaint.String()))
			}
			fmt.Printf("  %-36s %7.2f s\n", line, time.Since(began).Seconds())
		}
	}
}

func firstID(queue string) string {
	client := openDeadLetters()
	defer client.Close()
	for msg, err := range client.Source(queue).List(background, deadletter.Filter{Limit: 1}) {
		return must(msg, err).ID
	}
	panic("nothing is parked")
}

// pages times each console page until its first answer, and until nothing on it is still being read.
func pages(parked int) func() {
	return func() {
		queue, remove := newParked(scaled(parked))
		defer remove()
		id := firstID(queue)
		client := openDeadLetters()
		defer client.Close()
		handler := must(console.New(client, console.Config{Queues: []string{queue}}))
		defer handler.Close()
		server := httptest.NewServer(handler)
		defer server.Close()
		for _, query := range []string{"", "queue=QUEUE&view=flow", "queue=QUEUE&view=message&message=ID", "queue=QUEUE", "queue=QUEUE&view=replay&error=stock"} {
			complete := func() bool {
				response := must(http.Get(server.URL + "?" + strings.NewReplacer("QUEUE", queue, "ID", id).Replace(query)))
				defer response.Body.Close()
				if response.StatusCode != http.StatusOK {
					panic(query + ": " + response.Status)
				}
				return !strings.Contains(string(must(io.ReadAll(response.Body))), `data-every="500"`)
			}
			began := time.Now()
			done, answered := complete(), time.Since(began)
			await(func() bool { return done || complete() })
			fmt.Printf("  ?%-36s %5.2f s to answer, %5.2f s to complete\n", query, answered.Seconds(), time.Since(began).Seconds())
		}
	}
}
