package redisorder_test

import (
	"log"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/order/redisorder"
)

func Example() {
	rdb := redis.NewClient(&redis.Options{Addr: "localhost:6379"})
	policy := millpond.Policy{
		Order: order.Config{Key: order.ByHeader("account_id"), Store: redisorder.New(rdb)},
	}

	pond, err := millpond.New(millpond.Config{AMQP: amqp.NewDurableQueueConfig("amqp://localhost"), Default: policy})
	if err != nil {
		log.Fatal(err)
	}
	defer pond.Close()
}
