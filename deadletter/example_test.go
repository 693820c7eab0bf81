package deadletter_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/millpond-go/millpond/deadletter"
)

func Example() {
	ctx := context.Background()
	client, err := deadletter.Open(deadletter.Config{URL: os.Getenv("AMQP_URL")})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	orders := client.Source("orders")
	groups, err := orders.Groups(ctx, deadletter.Filter{Error: "timeout"})
	if err != nil {
		log.Fatal(err)
	}
	for _, group := range groups {
		progress, err := orders.Replay(ctx, deadletter.Filter{Cause: group.Key}, deadletter.ReplayOptions{Rate: 100})
		fmt.Printf("%q: %d of %d replayed\n", group.Cause, progress.Done, group.Count)
		if err != nil {
			log.Fatal(err)
		}
	}
}

func ExampleMessage_Cause() {
	for _, reason := range []string{"order 1041 not found", "order 9b1deb4d-3b7d not found"} {
		fmt.Println(deadletter.Message{Reason: reason}.Cause())
	}
	// Output:
	// order # not found
	// order # not found
}
