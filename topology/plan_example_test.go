package topology_test

import (
	"fmt"
	"time"

	"github.com/millpond-go/millpond/topology"
)

func ExampleScheme_Plan() {
	scheme := topology.Scheme{DLQName: "{queue}_error"}
	for _, queue := range scheme.Plan("orders", []time.Duration{5 * time.Minute}).Queues {
		fmt.Println(queue.Name)
	}
	// Output:
	// orders.retry.1s
	// orders.retry.10s
	// orders.retry.5m
	// orders.suspects
	// orders.suspects.crashes
	// orders_error
	// millpond.pauses
}
