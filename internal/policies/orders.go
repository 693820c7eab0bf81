package policies

import (
	"maps"
	"slices"

	"github.com/millpond-go/millpond/internal/scheduler"
)

// newOrders returns nil if no handler is ordered. named has the chains of Config.Handlers.
func newOrders(byDefault *scheduler.Order, named map[string]*chain) *scheduler.Orders {
	orders, byName := &scheduler.Orders{Uniform: len(named) == 0}, map[string]*scheduler.Order{}
	if byDefault != nil {
		orders.Stores = append(orders.Stores, byDefault.Store)
	}
	for _, name := range slices.Sorted(maps.Keys(named)) {
		own := named[name].order
		if byName[name] = own; own != nil {
			orders.Stores = append(orders.Stores, own.Store)
		}
	}
	if len(orders.Stores) == 0 {
		return nil
	}
	orders.Of = func(handler string) *scheduler.Order {
		if own, isNamed := byName[handler]; isNamed {
			return own
		}
		return byDefault
	}
	return orders
}

// Orders returns nil if no handler is ordered.
func (p *Set) Orders() *scheduler.Orders { return p.orders }
