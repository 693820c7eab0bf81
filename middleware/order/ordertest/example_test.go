package ordertest_test

import (
	"testing"

	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/ordertest"
)

func ExampleRun() {
	// In your own package, this is a Test function.
	_ = func(t *testing.T) {
		ordertest.Run(t, func(*testing.T) order.Store { return order.NewMemoryStore() })
	}
}
