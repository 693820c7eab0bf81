package integration

import (
	"net/http"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/layout"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
	"github.com/millpond-go/millpond/topology"
)

func TestRetriesUseSharedRungsWhenTheBrokerRefusesTheirOwn(t *testing.T) {
	t.Parallel()
	const delay = 300 * ms
	for name, restrict := range map[string]func(t *testing.T, url string){
		"no permission": func(t *testing.T, url string) {
			login, err := amqp091.ParseURI(url)
			require.NoError(t, err)
			testenv.Management(t, http.MethodPut, "permissions/"+testenv.VHost(url)+"/"+login.Username, map[string]string{"configure": "^work", "write": ".*", "read": ".*"}, nil)
		},
		"too many queues": func(t *testing.T, url string) {
			testenv.Management(t, http.MethodPut, "vhost-limits/"+testenv.VHost(url)+"/max-queues", map[string]int{"value": 1}, nil)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config := millpond.Config{AMQP: testpond.QueueConfig(testenv.AMQPURL(t), "classic"), Default: withSteps(10 * ms)}
			url := config.AMQP.Connection.AmqpURI
			var scheme topology.Scheme
			route, err := layout.Of(scheme).Route(delay, 0, topology.Destination{RoutingKey: "work"})
			require.NoError(t, err)
			conn, err := amqp091.Dial(url)
			require.NoError(t, err)
			defer conn.Close()
			require.NoError(t, topology.Declare(conn, topology.Join(layout.Of(scheme).Spine(), topology.Plan{Queues: route.Queues})))

			r := testpond.New(t, config)
			r.Queue = "work"
			r.Handle(1, func(msg *message.Message) error {
				if retry.Count(msg.Context()) == 0 {
					return retry.After(errBoom, delay)
				}
				return nil
			})
			restrict(t, url)
			r.Send("work", "first", "second")
			r.Await(delivery.Handled, 2)
			assert.Equal(t, -1, testenv.Depth(t, url, "millpond.delay.300ms.for.work"))
		})
	}
}
