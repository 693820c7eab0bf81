package order_test

import (
	"testing"

	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/ordertest"
)

func TestMemoryStore(t *testing.T) {
	t.Parallel()
	ordertest.Run(t, func(*testing.T) order.Store { return order.NewMemoryStore() })
}
