package pgstore_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	osexec "os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

func newPond(t *testing.T, url string, pool *pgxpool.Pool, onOutcome func(delivery.Outcome)) *millpond.Pond {
	inbox, err := pgstore.NewInbox(pool, pgstore.Config{})
	require.NoError(t, err)
	require.NoError(t, inbox.CreateTable(t.Context()))
	pond, err := millpond.New(millpond.Config{
		AMQP:      amqp.NewDurableQueueConfig(url),
		Default:   millpond.Policy{Retry: retry.Config{Backoff: retry.Steps(50 * time.Millisecond)}, Dedup: dedup.Config{Inbox: inbox, Key: dedup.ByContent}},
		Logger:    slog.New(slog.DiscardHandler),
		OnOutcome: onOutcome,
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pond.Close()) })
	return pond
}

func serve(t *testing.T, pond *millpond.Pond, queue string, pub message.Publisher, handler message.HandlerFunc) {
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{Concurrency: 8})
	require.NoError(t, err)
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	require.NoError(t, err)
	router.AddMiddleware(pond.Middleware)
	router.AddHandler("handler", queue, sub, "outputs", pub, handler)
	go func() { assert.NoError(t, router.Run(context.Background())) }()
	t.Cleanup(func() { assert.NoError(t, router.Close()) })
}

func declare(t *testing.T, url string) (queue string) {
	queue = testenv.Name(t)
	_, err := testenv.Channel(t, url).QueueDeclare(queue, true, false, false, false, nil)
	require.NoError(t, err)
	return queue
}

func receive[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(patience):
		require.FailNow(t, "nothing arrived")
		panic("unreachable")
	}
}

// flakyPublisher is offered everything, and refuses the first.
type flakyPublisher struct {
	offered chan *message.Message
	calls   atomic.Int32
}

func (p *flakyPublisher) Close() error { return nil }

func (p *flakyPublisher) Publish(_ string, messages ...*message.Message) error {
	p.offered <- messages[0].Copy()
	if p.calls.Add(1) == 1 {
		return errBroken
	}
	return nil
}

func TestOutputsWhosePublishFailsAfterTheCommitAreEmittedAgain(t *testing.T) {
	t.Parallel()
	url, pool := testenv.AMQPURL(t), connect(t, testenv.PostgresURL(t), 4)
	queue, outcomes := declare(t, url), make(chan delivery.Kind, 8)
	pond := newPond(t, url, pool, func(outcome delivery.Outcome) { outcomes <- outcome.Kind })
	pub := &flakyPublisher{offered: make(chan *message.Message, 8)}
	var calls atomic.Int32
	serve(t, pond, queue, pub, func(*message.Message) ([]*message.Message, error) {
		return []*message.Message{message.NewMessage(fmt.Sprint(calls.Add(1)), []byte("receipt"))}, nil
	})

	require.NoError(t, pond.Publisher().Publish(queue, message.NewMessage("order", nil)))
	require.ElementsMatch(t, []delivery.Kind{delivery.Retried, delivery.Handled}, []delivery.Kind{receive(t, outcomes), receive(t, outcomes)})
	refused, sent := receive(t, pub.offered), receive(t, pub.offered)
	require.True(t, refused.Equals(sent))
	require.NotEmpty(t, sent.Metadata.Get(delivery.CauseKey))

	require.NoError(t, pond.Publisher().Publish(queue, message.NewMessage("order", nil)))
	require.Equal(t, delivery.Duplicate, receive(t, outcomes))
	require.EqualValues(t, 1, calls.Load())
}

type transfer struct {
	From, To int
	Amount   int64
}

const (
	workerQueueVar = "PGSTORE_TEST_WORKER_QUEUE"
	settledPrefix  = "settled "
)

func TestEveryBalanceIsExactThoughTransfersRepeatAndWorkersAreKilled(t *testing.T) {
	if queue := os.Getenv(workerQueueVar); queue != "" {
		work(t, queue)
		return
	}
	t.Parallel()
	const accounts, transfers, resends, kills = 200, 10_000, 2_000, 8
	random := rand.New(rand.NewPCG(1, 2))
	amqpURL, postgresURL := testenv.AMQPURL(t), testenv.PostgresURL(t)
	queue, pool := declare(t, amqpURL), connect(t, postgresURL, 2)
	exec(t, pool, fmt.Sprintf(`CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL);
		INSERT INTO accounts SELECT n, 0 FROM generate_series(0, %d) n`, accounts-1))

	want := make([]int64, accounts)
	var messages []*message.Message
	for i := range transfers {
		tr := transfer{From: random.IntN(accounts), To: random.IntN(accounts), Amount: 1 + random.Int64N(1e6)}
		want[tr.From] -= tr.Amount
		want[tr.To] += tr.Amount
		payload, err := json.Marshal(tr)
		require.NoError(t, err)
		messages = append(messages, message.NewMessage(fmt.Sprint("first-", i), payload))
		middleware.SetCorrelationID(fmt.Sprint(i), messages[len(messages)-1])
		if i%(transfers/resends) == 0 {
			// Some resends race their original, and some come long after it.
			back := 1 + random.IntN([]int{1, len(messages)}[random.IntN(2)])
			resend := messages[len(messages)-back].Copy()
			resend.UUID = fmt.Sprint("resend-", i)
			messages = append(messages, resend)
		}
	}
	require.NoError(t, newPond(t, amqpURL, pool, nil).Publisher().Publish(queue, messages...))

	env := append(os.Environ(), workerQueueVar+"="+queue, "AMQP_URL="+amqpURL, "POSTGRES_URL="+postgresURL)
	reports := make(chan string, len(messages))
	kill := []func(){startWorker(t, env, reports), startWorker(t, env, reports)}
	settled := map[string]bool{}
	settle := func(n int) {
		for len(settled) < n {
			settled[receive(t, reports)] = true
		}
	}
	for range kills {
		settle(len(settled) + 1 + random.IntN(len(messages)/kills-1))
		victim := random.IntN(len(kill))
		kill[victim]()
		kill[victim] = startWorker(t, env, reports)
	}
	settle(len(messages))

	rows, err := pool.Query(t.Context(), "SELECT balance FROM accounts ORDER BY id")
	require.NoError(t, err)
	got, err := pgx.CollectRows(rows, pgx.RowTo[int64])
	require.NoError(t, err)
	require.Equal(t, want, got)
}

// startWorker runs the calling test in another process, which reports the UUID of each message it settles.
func startWorker(t *testing.T, env []string, reports chan<- string) (kill func()) {
	cmd := osexec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = env
	_, err := cmd.StdinPipe() // the worker ends when this closes, as it does if we die
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			if id, ok := strings.CutPrefix(lines.Text(), settledPrefix); ok {
				reports <- id
			} else {
				t.Error("worker:", lines.Text())
			}
		}
		assert.EqualError(t, cmd.Wait(), "signal: killed")
	}()
	kill = func() {
		_ = cmd.Process.Kill() // it may be gone already
		<-done
	}
	t.Cleanup(kill)
	return kill
}

func work(t *testing.T, queue string) {
	pool := connect(t, os.Getenv("POSTGRES_URL"), 9)
	pond := newPond(t, os.Getenv("AMQP_URL"), pool, func(outcome delivery.Outcome) {
		switch outcome.Kind {
		case delivery.Handled, delivery.Duplicate:
			fmt.Println(settledPrefix + outcome.Message.UUID)
		case delivery.PutOff:
		default:
			fmt.Println(outcome.Kind, outcome.Err)
		}
	})
	serve(t, pond, queue, pond.Publisher(), func(msg *message.Message) ([]*message.Message, error) {
		var tr transfer
		if err := json.Unmarshal(msg.Payload, &tr); err != nil {
			return nil, err
		}
		if tr.From > tr.To { // one lock order
			tr = transfer{From: tr.To, To: tr.From, Amount: -tr.Amount}
		}
		const add = "UPDATE accounts SET balance = balance + $2 WHERE id = $1"
		var batch pgx.Batch
		batch.Queue(add, tr.From, -tr.Amount)
		batch.Queue(add, tr.To, tr.Amount)
		return nil, pgstore.Tx(msg.Context()).SendBatch(msg.Context(), &batch).Close()
	})
	_, _ = io.Copy(io.Discard, os.Stdin)
}
