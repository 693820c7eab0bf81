package order_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/pgorder"
	"github.com/millpond-go/millpond/middleware/order/redisorder"
	"github.com/millpond-go/millpond/middleware/retry"
)

func TestOrderHoldsWithTheInboxARuleTheBrakeAndCQRS(t *testing.T) {
	t.Parallel()
	t.Run("redis", func(t *testing.T) {
		t.Parallel()
		options, err := redis.ParseURL(testenv.RedisURL(t))
		require.NoError(t, err)
		client := redis.NewClient(options)
		t.Cleanup(func() { client.Close() })
		postEntries(t, openPool(t), redisorder.New(client))
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		pool := openPool(t)
		store, err := pgorder.New(pool, pgorder.Config{})
		require.NoError(t, err)
		require.NoError(t, store.CreateTable(t.Context()))
		postEntries(t, pool, store)
	})
}

func openPool(t *testing.T) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), testenv.PostgresURL(t))
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

type entry struct {
	Account string
	Number  int
}

// postEntries sends each entry twice. Every account's second meets a rule, and its fourth an outage.
func postEntries(t *testing.T, pool *pgxpool.Pool, store order.Store) {
	const ruleDelay = 300 * time.Millisecond
	errLocked, errDown := errors.New("locked"), errors.New("down")
	accounts, numbers := []string{"a", "b", "c"}, []int{1, 2, 3, 4, 5, 6}
	inbox, err := pgstore.NewInbox(pool, pgstore.Config{})
	require.NoError(t, err)
	require.NoError(t, inbox.CreateTable(t.Context()))
	_, err = pool.Exec(t.Context(), "CREATE TABLE entries (id serial, account text, number int)")
	require.NoError(t, err)

	r := testpond.New(t, millpond.Config{Handlers: map[string]millpond.Policy{"post": {
		Order: order.Config{Key: order.ByHeader("account"), Store: store},
		Dedup: dedup.Config{Inbox: inbox},
		Retry: retry.Config{
			Backoff: retry.Exponential{Initial: time.Second, Max: time.Second, Retries: 50},
			Rules:   []retry.Rule{{When: retry.Is(errLocked), Backoff: retry.Steps(ruleDelay)}},
		},
		Brake: brake.Config{Failures: 2, When: retry.Is(errDown), Probe: 50 * time.Millisecond},
	}}})
	var recovered atomic.Bool
	post := func(ctx context.Context, e *entry) error {
		switch _, err := pgstore.Tx(ctx).Exec(ctx, "INSERT INTO entries (account, number) VALUES ($1, $2)", e.Account, e.Number); {
		case err != nil:
			return err
		case e.Number == 2 && retry.Count(ctx) == 0:
			return errLocked
		case e.Number == 4 && !recovered.Load():
			return errDown
		}
		return nil
	}
	marshaler := cqrs.JSONMarshaler{}
	processor, err := cqrs.NewCommandProcessorWithConfig(r.Router, cqrs.CommandProcessorConfig{
		GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) { return r.Queue, nil },
		SubscriberConstructor: func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) {
			return r.NewSubscriber(millpond.SubscriberConfig{Concurrency: 8})
		},
		Marshaler: marshaler,
	})
	require.NoError(t, err)
	require.NoError(t, processor.AddHandlers(cqrs.NewCommandHandler("post", post)))
	r.Run()
	for _, number := range numbers {
		for _, account := range accounts {
			msg, err := marshaler.Marshal(entry{account, number})
			require.NoError(t, err)
			msg.Metadata.Set("account", account)
			require.NoError(t, r.Publisher().Publish(r.Queue, msg, msg))
		}
	}

	r.Await(delivery.Paused, 1)
	recovered.Store(true)
	r.Await(delivery.Handled, len(accounts)*len(numbers))
	r.Await(delivery.Duplicate, len(accounts)*len(numbers))
	for _, account := range accounts {
		rows, _ := pool.Query(t.Context(), "SELECT number FROM entries WHERE account = $1 ORDER BY id", account)
		posted, err := pgx.CollectRows(rows, pgx.RowTo[int])
		require.NoError(t, err)
		assert.Equal(t, numbers, posted, account)
	}
	assert.Equal(t, ruleDelay, r.Outcomes(delivery.Retried)[0].Delay)
	assert.NotEmpty(t, r.Outcomes(delivery.Blocked))
	assert.Empty(t, r.Outcomes(delivery.OrderLost))
}
