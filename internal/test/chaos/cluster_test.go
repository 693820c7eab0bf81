package chaos

import (
	"slices"
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/topology"
)

func TestCluster(t *testing.T) {
	t.Parallel()
	c := &cluster{nodes: testenv.StartRabbitMQCluster(t, 3)}
	var urls []string
	for _, node := range c.nodes {
		node.ShortenHolds()
		urls = append(urls, node.URL())
	}
	// Led by another node than its consumer's, an ordered queue goes on counting that consumer once it is dead.
	orderedLane := ordered("quorum")[2]
	conn, err := amqp091.Dial(urls[2])
	require.NoError(t, err)
	require.NoError(t, topology.Declare(conn, topology.Plan{Queues: []topology.Queue{
		{Name: orderedLane.Queue(), Arguments: orderedLane.AMQP().Queue.Arguments}, layout.Of(topology.Scheme{}).OrderCommands(orderedLane.Queue()),
	}}))
	require.NoError(t, conn.Close())
	r := newRun(t, plan{
		binary:   buildWorker(t),
		amqpURLs: urls, redisURL: testenv.RedisURL(t), postgresURL: testenv.PostgresURL(t),
		queueTypes: []string{"quorum"}, orderedLanes: []Lane{orderedLane}, workerCount: 3, jobs: 1_000, rate: 80,
	})
	lane := r.settings.Lanes[0]

	// A queue is led by the node it was declared on, so the first kill also makes the clients fail over.
	r.suffer(
		c.killLeader("a tier", tier(lane, oldSteps[1])),
		fault{"return of the dead node, once its consumers have been passed", func(r *run) {
			r.awaitOwner(orderedLane, time.Now())
			c.dead.Start()
			c.dead = nil
		}},
		c.killLeader("a work queue", lane.Queue()),
	)
	// On 3.10 a tier can go on asking the dead leader's node, and holds its messages until that is back.
	if strings.HasPrefix(c.alive().Version(), "3.10.") || c.keepsDeliveries(r) {
		t.Log("the dead node is brought back")
		c.dead.Start()
	}
	r.assertPromisesKept(r.audit(c.alive().URL(), patience))
}

type cluster struct {
	nodes []*testenv.RabbitMQ
	dead  *testenv.RabbitMQ
}

func (c *cluster) alive() *testenv.RabbitMQ {
	return c.nodes[slices.IndexFunc(c.nodes, func(node *testenv.RabbitMQ) bool { return node != c.dead })]
}

// keepsDeliveries reports whether a work queue never has everything acked. It keeps what a
// replaced consumer had, for as long as that consumer's node is dead.
func (c *cluster) keepsDeliveries(r *run) bool {
	suspected := slices.Clone(r.settings.Lanes)
	for deadline := time.Now().Add(patience / 3); len(suspected) > 0 && time.Now().Before(deadline); time.Sleep(time.Second) {
		listing := c.alive().Ctl("list_queues", "name", "messages_unacknowledged")
		suspected = slices.DeleteFunc(suspected, func(lane Lane) bool { return strings.Contains(listing, "\n"+lane.Queue()+"\t0\n") })
	}
	return len(suspected) > 0
}

// killLeader leaves the node down, so the run goes on only if the other two take over.
func (c *cluster) killLeader(what, queue string) fault {
	return fault{"kill -9 of the leader of " + what, func(r *run) {
		r.awaitQueue(c.alive().URL(), queue)
		listing := c.alive().Ctl("list_queues", "name", "leader")
		leader := slices.IndexFunc(c.nodes, func(node *testenv.RabbitMQ) bool {
			return strings.Contains(listing, "\n"+queue+"\t"+node.Node())
		})
		require.NotEqual(r.t, -1, leader, "%s has no leader:\n%s", queue, listing)
		r.awaitFlow(0)
		c.dead = c.nodes[leader]
		c.dead.Kill()
		r.broker = c.alive()
	}}
}
