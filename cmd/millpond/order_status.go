package main

import (
	"context"
	"fmt"
	"io"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/millpond-go/millpond/deadletter"
)

const ownersAskedAtOnce = 16

// orderStatus is what an ordered queue's owner says of it.
type orderStatus struct {
	Queue string `json:"queue"`
	// BlockedKeys is nil if the owner could not be asked, and Error then says why.
	BlockedKeys *int      `json:"blocked_keys"`
	Since       time.Time `json:"since,omitzero"`
	Error       string    `json:"error,omitzero"`
}

func askOwners(ctx context.Context, client *deadletter.Client, status deadletter.Status) []orderStatus {
	orders := []orderStatus{}
	for _, q := range status.Queues {
		if q.Ordered {
			orders = append(orders, orderStatus{Queue: q.Name})
		}
	}
	var asking errgroup.Group
	asking.SetLimit(ownersAskedAtOnce)
	for i := range orders {
		asking.Go(func() error {
			o := &orders[i]
			oldest, total, err := client.Order(o.Queue).List(ctx, 1)
			if err != nil {
				o.Error = err.Error()
			} else if o.BlockedKeys = &total; len(oldest) > 0 {
				o.Since = oldest[0].Since
			}
			return nil
		})
	}
	_ = asking.Wait()
	return orders
}

// printOrders returns a note for each count that is unknown.
func printOrders(table io.Writer, orders []orderStatus) (notes []string) {
	if len(orders) > 0 {
		fmt.Fprintln(table, "\nORDERED\tBLOCKED KEYS\tOLDEST SINCE")
	}
	for _, o := range orders {
		count := "?"
		if o.BlockedKeys != nil {
			count = strconv.Itoa(*o.BlockedKeys)
		} else {
			notes = append(notes, "Blocked keys are unknown: "+safe(hideLogins(o.Error))+".")
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", safe(o.Queue), count, when(o.Since))
	}
	return notes
}
