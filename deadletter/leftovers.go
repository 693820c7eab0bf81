package deadletter

import (
	"context"
	"errors"
	"fmt"
	"slices"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// A scan can begin before the broker has put back all that it took, or meet the timeout itself.
const leftoverScans = 3

// removeLeftovers removes one message for each of ids. They were dealt with, but the broker
// took them back before they could be removed, so the next replay would send them again.
func (s *Source) removeLeftovers(ctx context.Context, ids []string) (err error) {
	ctx, cancel := withGrace(ctx)
	defer cancel()
	scan := Scan{MaxPage: maxPage, MaxBytes: pageBytes, Visit: func(page []amqp091.Delivery, _ int) (seen int, remove []int, err error) {
		for i := range page {
			if at := slices.Index(ids, Decode(page[i]).ID); at >= 0 {
				ids, remove = slices.Delete(ids, at, at+1), append(remove, i)
			}
		}
		if len(ids) == 0 {
			err = errEnough
		}
		return len(page), remove, err
	}}
	for range leftoverScans {
		var again []string
		again, err = s.scanOnce(ctx, scan)
		if ids = append(ids, again...); len(ids) == 0 {
			return nil
		}
	}
	return errors.Join(fmt.Errorf("these were dealt with but may still be parked; purge them before you go on: %q", ids), err)
}
