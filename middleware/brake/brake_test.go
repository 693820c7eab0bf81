package brake_test

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/millpondtest"
)

// service has one handler, which does as each message's payload says. A retry waits for a day.
type service struct {
	*millpondtest.Pond
	t *testing.T

	mu    sync.Mutex
	calls []time.Duration
}

func start(t *testing.T, config brake.Config) *service {
	pond, err := millpondtest.New(millpond.Config{
		Default: millpond.Policy{Brake: config, Retry: retry.Config{Backoff: retry.Steps(24 * time.Hour)}},
		Logger:  slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, pond.Close()) })
	sub, err := pond.NewSubscriber(millpond.SubscriberConfig{})
	require.NoError(t, err)
	s, began := &service{Pond: pond, t: t}, time.Now()
	router := message.NewDefaultRouter(nil)
	router.AddMiddleware(pond.Middleware)
	router.AddConsumerHandler("handler", "q", sub, func(msg *message.Message) error {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.calls = append(s.calls, time.Since(began))
		return results[string(msg.Payload)]
	})
	go func() { assert.NoError(t, router.Run(t.Context())) }()
	<-router.Running()
	return s
}

var results = map[string]error{
	"ok": nil, "down": errors.New("down"), "permanent": retry.Permanent(errors.New("malformed")), "snooze": retry.Snooze(24 * time.Hour),
}

func (s *service) send(payloads string) {
	for payload := range strings.FieldsSeq(payloads) {
		require.NoError(s.t, s.Publisher().Publish("q", message.NewMessage(watermill.NewUUID(), []byte(payload))))
	}
	synctest.Wait()
}

func (s *service) callTimes() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return fmt.Sprint(s.calls)
}

func (s *service) count(kind delivery.Kind) int {
	return len(slices.DeleteFunc(s.Outcomes(), func(o millpond.Outcome) bool { return o.Kind != kind }))
}

func TestWhichFailuresEngageIt(t *testing.T) {
	for payloads, engaged := range map[string]int{
		"down down":                  0,
		"down down down":             1,
		"down down ok down down":     0,
		"down down permanent snooze": 0,
		"down permanent down down":   1,
		"down snooze down down":      1,
	} {
		synctest.Test(t, func(t *testing.T) {
			s := start(t, brake.Config{Failures: 3})
			s.send(payloads)
			assert.Equal(t, engaged, s.count(delivery.Paused), payloads)
		})
	}
}

func TestProbesDoubleUpToTheCapAndSpendNoRetry(t *testing.T) {
	for want, config := range map[string]brake.Config{
		"[0s 0s 1s 3s 7s 15s 31s 1m1s 1m31s]": {},
		"[0s 0s 10s 30s 55s 1m20s]":           {Probe: 10 * time.Second, MaxProbe: 25 * time.Second},
		"[0s 0s 45s 1m30s]":                   {Probe: 45 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			config.Failures = 2
			s := start(t, config)
			s.send(strings.Repeat("down ", 20))
			time.Sleep(100 * time.Second)
			assert.Equal(t, want, s.callTimes())
			assert.Equal(t, 1, s.count(delivery.Retried), "only the failure before it was engaged")
		})
	}
}

func TestAProbeThatShowsNothingIsFollowedAtOnceAndASuccessReleasesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := start(t, brake.Config{Failures: 2, Probe: time.Minute})
		s.send("down down permanent snooze ok")
		time.Sleep(time.Minute - time.Millisecond)
		assert.Equal(t, "[0s 0s]", s.callTimes())
		time.Sleep(2 * time.Millisecond)
		assert.Equal(t, []int{1, 1, 1, 1}, []int{s.count(delivery.Parked), s.count(delivery.Snoozed), s.count(delivery.Handled), s.count(delivery.Resumed)})
	})
}

func TestPauseStopsTheProbesAndResumeDoesNotWaitForOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := start(t, brake.Config{Failures: 2})
		s.send("down down ok")
		require.NoError(t, s.Pause("handler"))
		time.Sleep(time.Hour)
		assert.Equal(t, "[0s 0s]", s.callTimes())

		require.NoError(t, s.Resume("handler"))
		synctest.Wait()
		assert.Equal(t, []int{1, 1, 1}, []int{s.count(delivery.Paused), s.count(delivery.Resumed), s.count(delivery.Handled)})
	})
}

func TestTheHookMayResumeAndHearsEachChangeInOrder(t *testing.T) {
	var b *brake.Brake
	var heard []delivery.Kind
	b, err := brake.New(brake.Config{}, func(o delivery.Outcome) {
		b.Resume()
		heard = append(heard, o.Kind)
	})
	require.NoError(t, err)
	b.Pause()
	assert.Equal(t, []delivery.Kind{delivery.Paused, delivery.Resumed}, heard)
}

func TestABadSettingIsNamed(t *testing.T) {
	for want, config := range map[string]brake.Config{
		"Brake.Failures is 1;":  {Failures: 1},
		"Brake.Failures is -1;": {Failures: -1},
		"Brake.Probe is 1ms;":   {Probe: time.Millisecond},
		"Brake.MaxProbe is 1s;": {Probe: time.Minute, MaxProbe: time.Second},
	} {
		_, err := brake.New(config, nil)
		assert.ErrorContains(t, err, want)
	}
}
