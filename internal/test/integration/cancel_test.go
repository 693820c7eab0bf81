package integration

import (
	"database/sql"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
	"github.com/millpond-go/millpond/middleware/dedup/redisstore"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func redisDedup(t *testing.T, url string) dedup.Config {
	options, err := redis.ParseURL(url)
	require.NoError(t, err)
	client := redis.NewClient(options)
	t.Cleanup(func() { _ = client.Close() })
	return dedup.Config{Store: redisstore.New(client)}
}

func reminder(id, text string) *message.Message {
	msg := testpond.Delayed(id, 100*time.Millisecond)
	msg.Payload = []byte(text)
	return msg
}

func TestAnotherServiceCancelsAndReschedules(t *testing.T) {
	t.Parallel()
	url := testenv.AMQPURL(t)
	for name, newDedup := range map[string]func(*testing.T) dedup.Config{
		"redis":            func(t *testing.T) dedup.Config { return redisDedup(t, testenv.RedisURL(t)) },
		"stock subscriber": func(t *testing.T) dedup.Config { return redisDedup(t, testenv.RedisURL(t)) },
		"postgres": func(t *testing.T) dedup.Config {
			pool, err := pgxpool.New(t.Context(), testenv.PostgresURL(t))
			require.NoError(t, err)
			t.Cleanup(pool.Close)
			store, err := pgstore.New(pool, pgstore.Config{})
			require.NoError(t, err)
			require.NoError(t, store.CreateTable(t.Context()))
			return dedup.Config{Store: store}
		},
		"inbox on one connection": func(t *testing.T) dedup.Config {
			db, err := sql.Open("pgx", testenv.PostgresURL(t))
			require.NoError(t, err)
			t.Cleanup(func() { _ = db.Close() })
			db.SetMaxOpenConns(1)
			inbox, err := pgstore.NewSQLInbox(db, pgstore.Config{})
			require.NoError(t, err)
			require.NoError(t, inbox.CreateTable(t.Context()))
			return dedup.Config{Inbox: inbox}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config := millpond.Config{AMQP: amqp.NewDurableQueueConfig(url), Handlers: map[string]millpond.Policy{"handler": {Dedup: newDedup(t)}}}
			producer, r := testpond.New(t, config), testpond.New(t, config)
			sub := r.Subscriber(millpond.SubscriberConfig{})
			if name == "stock subscriber" {
				adapted, err := r.Adapt(config.AMQP)
				require.NoError(t, err)
				sub, err = amqp.NewSubscriber(adapted, watermill.NopLogger{})
				require.NoError(t, err)
			}
			require.NoError(t, sub.SubscribeInitialize(r.Queue))

			require.NoError(t, producer.Publisher().Publish(r.Queue, reminder("paid", "paid"), reminder("moved", "old"), reminder("kept", "kept")))
			require.NoError(t, producer.Cancel(t.Context(), r.Queue, "paid"))
			require.NoError(t, producer.Cancel(t.Context(), r.Queue, "moved"))
			require.NoError(t, producer.Publisher().Publish(r.Queue, reminder("moved", "new"), reminder("moved", "new")))
			r.Router.AddConsumerHandler("handler", r.Queue, sub, func(*message.Message) error { return nil })
			r.Run()

			for kind, want := range map[delivery.Kind][]string{delivery.Cancelled: {"paid", "old"}, delivery.Handled: {"kept", "new"}, delivery.Duplicate: {"new"}} {
				var got []string
				for _, outcome := range r.Await(kind, len(want)) {
					got = append(got, string(outcome.Message.Payload))
					require.NotContains(t, outcome.Message.Metadata, "millpond-schedule")
				}
				require.ElementsMatch(t, want, got, kind)
			}
		})
	}
}

func TestACancelHoldsThroughAnOutageOfItsStore(t *testing.T) {
	t.Parallel()
	proxy := testenv.NewProxy(t, testenv.RedisURL(t))
	r := testpond.New(t, millpond.Config{Handlers: map[string]millpond.Policy{"handler": {Dedup: redisDedup(t, proxy.URL())}}})
	require.NoError(t, r.Subscriber(millpond.SubscriberConfig{}).SubscribeInitialize(r.Queue))
	require.NoError(t, r.Publisher().Publish(r.Queue, reminder("paid", "")))
	require.NoError(t, r.Cancel(t.Context(), r.Queue, "paid"))

	proxy.Refuse()
	proxy.Cut()
	require.ErrorIs(t, r.Cancel(t.Context(), r.Queue, "due"), dedup.ErrUnavailable)
	require.NoError(t, r.Publisher().Publish(r.Queue, reminder("due", "")), "publishing does not need the store")
	r.Handle(1, func(*message.Message) error { return nil })
	r.Await(delivery.Paused, 1)
	proxy.Restore()
	require.Equal(t, "paid", r.Await(delivery.Cancelled, 1)[0].Message.UUID)
	require.Equal(t, "due", r.Await(delivery.Handled, 1)[0].Message.UUID)
}

func TestAMemoryStoreCancelsOnlyWhereThereIsASubscriber(t *testing.T) {
	t.Parallel()
	r := testpond.New(t, millpond.Config{Default: millpond.Policy{Dedup: dedup.Config{Store: dedup.NewMemoryStore(0)}}})
	require.ErrorIs(t, r.Cancel(t.Context(), r.Queue, "id"), millpond.ErrCannotCancel)
	r.Subscriber(millpond.SubscriberConfig{})
	require.NoError(t, r.Cancel(t.Context(), r.Queue, "id"))
}
