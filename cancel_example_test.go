package millpond_test

import (
	"context"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond"
)

// To reschedule a reminder, cancel it and publish it again.
func ExamplePond_Cancel() {
	var pond *millpond.Pond // with a dedup store in one of its policies
	ctx, orderID := context.Background(), "order-17"

	if err := pond.Cancel(ctx, "reminders", orderID); err != nil {
		log.Fatal(err)
	}
	reminder := message.NewMessage(orderID, []byte("please pay"))
	delay.Message(reminder, delay.For(7*24*time.Hour))
	err := pond.Publisher().Publish("reminders", reminder)
	if err != nil {
		log.Fatal(err)
	}
}
