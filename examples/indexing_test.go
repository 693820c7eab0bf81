package examples

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/rabbitmq/amqp091-go"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/examples/indexing"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

// searchIndex records the requests that it accepts. The first save of the kettle hangs until its
// client dies, and the second is refused.
type searchIndex struct {
	mu          sync.Mutex
	kettleSaves int
	answered    []string
}

func (s *searchIndex) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body) // The server notices a dead client only after the body.
	request, attempt := r.Method+" "+r.URL.Path, 0
	s.mu.Lock()
	if request == "PUT /_doc/kettle" {
		s.kettleSaves++
		attempt = s.kettleSaves
	}
	if attempt != 1 && attempt != 2 {
		s.answered = append(s.answered, request)
	}
	s.mu.Unlock()
	switch attempt {
	case 1:
		<-r.Context().Done()
	case 2:
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}

func (s *searchIndex) state() (hung bool, answered []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.kettleSaves > 0, slices.Clone(s.answered)
}

func TestIndexing(t *testing.T) {
	t.Parallel()
	url, store, index := testenv.AMQPURL(t), testenv.StartRedis(t), &searchIndex{}
	server := httptest.NewServer(index)
	t.Cleanup(server.Close)
	env := []string{"AMQP_URL=" + url, "REDIS_URL=" + store.URL(), "SEARCH_URL=" + server.URL}

	// With no queue, both saves are unroutable. With room for one, the second is nacked.
	producer := start(t, env, "producer", "-speed=10")
	for _, l := range producer.await(2, "unroutable") {
		assert.Contains(t, l.Reason, "NO_ROUTE")
	}
	policy := "/api/policies/" + testenv.VHost(url) + "/tiny"
	testenv.Management(t, http.MethodPut, policy, map[string]any{
		"pattern": "^indexing$", "definition": map[string]any{"max-length": 1, "overflow": "reject-publish"},
	}, nil)
	channel := testenv.Channel(t, url)
	_, err := channel.QueueDeclare("indexing", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, channel.QueueBind("indexing", "product.*", "catalog", false, nil))
	assert.Contains(t, producer.await(1, "nacked")[0].Reason, "nack")
	testenv.Management(t, http.MethodDelete, policy, nil, nil)
	require.Zero(t, producer.awaitExit())

	doomed := start(t, env, "consumer", "-speed=15")
	require.Eventually(t, func() bool { hung, _ := index.state(); return hung }, testpond.Patience, testpond.Tick)
	doomed.await(1, "handled")
	doomed.kill()
	assert.Equal(t, []string{`{"product":"teapot","version":1}`}, items(doomed.logged("handled")), "the kettle's removal waits for its save")

	// As Spring sends them: no UUID, and a resend that differs in all but the header.
	for _, body := range []string{`{"product":"mug","version":1}`, `{"version":1,"product":"mug"}`} {
		require.NoError(t, channel.Publish("catalog", indexing.Save, false, false, amqp091.Publishing{
			Headers: amqp091.Table{indexing.CorrelationHeader: "c-1", "__TypeId__": "Product"}, Body: []byte(body),
		}))
	}
	consumer := start(t, env, "consumer", "-speed=15")
	consumer.await(3, "handled")
	consumer.await(1, "duplicate", `{"version":1,"product":"mug"}`)
	consumer.interrupt()

	_, answered := index.state()
	assert.ElementsMatch(t, []string{"PUT /_doc/kettle", "PUT /_doc/teapot", "DELETE /_doc/kettle", "PUT /_doc/mug"}, answered)
	assert.Less(t, slices.Index(answered, "PUT /_doc/kettle"), slices.Index(answered, "DELETE /_doc/kettle"))
	assertKeysExpire(t, store.URL(), 4, 1000*time.Second/15)
}

func assertKeysExpire(t *testing.T, redisURL string, n int, window time.Duration) {
	options, err := redis.ParseURL(redisURL)
	require.NoError(t, err)
	client := redis.NewClient(options)
	defer client.Close()
	keys, err := client.Keys(t.Context(), "millpond:dedup:*").Result()
	require.NoError(t, err)
	require.Len(t, keys, n)
	for _, key := range keys {
		left := client.PTTL(t.Context(), key).Val()
		assert.Positive(t, left)
		assert.LessOrEqual(t, left, window+time.Millisecond)
	}
}
