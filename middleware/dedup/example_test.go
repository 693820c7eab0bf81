package dedup_test

import (
	"fmt"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/dedup"
)

func Example() {
	deduplicate, err := dedup.New(dedup.Config{Store: dedup.NewMemoryStore(0)})
	if err != nil {
		log.Fatal(err)
	}
	// With a router, this is router.AddMiddleware(deduplicate).
	handle := deduplicate(func(msg *message.Message) ([]*message.Message, error) {
		fmt.Println("handled", string(msg.Payload))
		return nil, nil
	})

	reserve := message.NewMessage(watermill.NewUUID(), []byte("reserve"))
	charge := message.NewMessage(watermill.NewUUID(), []byte("charge"))
	for _, msg := range []*message.Message{reserve, reserve.Copy(), charge} {
		if _, err := handle(msg); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// handled reserve
	// handled charge
}

func ExampleByHeader() {
	shared := dedup.Config{Store: dedup.NewMemoryStore(0)}

	payments := dedup.Config{Key: dedup.ByHeader("payment_id"), Window: 24 * time.Hour}

	_, err := dedup.New(payments.Or(shared))
	fmt.Println(payments.Key, err)
	// Output: header:payment_id <nil>
}
