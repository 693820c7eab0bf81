package chaos

import (
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

// It runs alone, since the others would starve its broker; see declareRungs.
func TestChaos(t *testing.T) {
	broker := testenv.StartRabbitMQ(t)
	redis := testenv.StartRedis(t, "--appendonly", "yes")
	postgres := testenv.StartPostgres(t)
	proxy := testenv.NewProxy(t, broker.URL())

	full := os.Getenv("MILLPOND_CHAOS") == "full"
	// More would exhaust two cores, and with them the broker; see declareRungs.
	jobs, rate, outage, giveUp := 100_000, 600, 4*time.Second, brokerHold
	orderedLanes := slices.Concat(ordered("classic")[:1], ordered("quorum")[1:])
	if !full {
		jobs, rate, outage, giveUp = 2_000, 120, time.Second, patience
		broker.ShortenHolds()
	}
	r := newRun(t, plan{
		binary:   buildWorker(t, raceFlag()...),
		amqpURLs: []string{proxy.URL() + "?heartbeat=3"}, redisURL: redis.URL(), postgresURL: postgres.URL(),
		queueTypes: []string{"classic", "quorum"}, orderedLanes: orderedLanes,
		workerCount: 3, jobs: jobs, rate: rate, alwaysSlowJobs: full,
	})

	r.broker = broker

	quick := []fault{
		signalWorker("SIGKILL", syscall.SIGKILL), signalWorker("SIGTERM", syscall.SIGTERM),
		swallowTraffic(proxy),
	}
	slow := []fault{
		crashBroker(broker), crashServer("Redis", redis, outage), crashServer("Postgres", postgres, outage),
		stallConnections(proxy, outage), memoryAlarm(broker, outage), changePolicy,
	}
	faults := slices.Concat(quick, slow, []fault{deleteEmptyTier(broker.URL()), dropRepeatedly(proxy, 3), freezeBriefly, freezePastHeartbeats})
	if full {
		pastHeartbeats := stallConnections(proxy, 12*time.Second)
		quick = append(quick, cutConnections(proxy))
		faults = slices.Concat(faults, slices.Repeat(quick, 4), slow, []fault{pastHeartbeats, dropRepeatedly(proxy, 15), freezeBriefly, freezePastHeartbeats})
	}
	r.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })

	r.suffer(faults...)
	r.assertPromisesKept(r.audit(broker.URL(), giveUp))
}
