package deadletter_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/millpond-go/millpond/deadletter"
)

func ExampleOrder() {
	ctx := context.Background()
	client, err := deadletter.Open(deadletter.Config{URL: os.Getenv("AMQP_URL")})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	ledger := client.Order("ledger")
	key, err := ledger.Get(ctx, "acct-17")
	if err == nil && key.Parked {
		fmt.Printf("%d messages have waited since %s, because of %q\n", key.Behind, key.Since, key.Error)
		_, err = ledger.Skip(ctx, key, deadletter.SkipOptions{})
	}
	if err != nil {
		log.Print(err)
	}
}
