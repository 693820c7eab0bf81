package rabbitmq_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/rabbitmq"
)

// One middleware alone, with no pond: a failed message is parked at once.
func Example() {
	config := amqp.NewDurableQueueConfig("amqp://guest:guest@localhost:5672/")
	client, err := rabbitmq.Connect(rabbitmq.Config{Connection: config.Connection})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	sub, subErr := client.NewSubscriber(rabbitmq.SubscriberConfig{AMQP: config})
	park, parkErr := poison.New(poison.Config{})
	if err := errors.Join(subErr, parkErr); err != nil {
		log.Panic(err)
	}
	router := message.NewDefaultRouter(nil)
	router.AddConsumerHandler("billing", "orders", sub, func(*message.Message) error { return nil }).AddMiddleware(park)
}

func ExampleMarshaler() {
	config := amqp.NewDurableQueueConfig("amqp://guest:guest@localhost:5672/")
	config.Marshaler = rabbitmq.Marshaler{Inner: config.Marshaler}

	msg, err := config.Marshaler.Unmarshal(amqp091.Delivery{Headers: amqp091.Table{"attempt": int32(3)}})
	fmt.Println(msg.Metadata, err)
	// Output: map[attempt:3] <nil>
}
