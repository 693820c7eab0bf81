package retry_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/retry"
)

var errCardDeclined = errors.New("card declined")

func Example() {
	config := retry.Config{
		Backoff: retry.Exponential{Initial: 2 * time.Second, Max: 10 * time.Second, Retries: 4},
		Rules: []retry.Rule{
			{When: retry.Is(errCardDeclined), Backoff: retry.Never},
			{When: retry.As[*net.OpError](), Backoff: retry.Steps(time.Minute, time.Hour)},
		},
		MaxAge: 24 * time.Hour,
	}
	fmt.Println(config.Tiers())
	// Output: [2s 4s 8s 10s 1m0s 1h0m0s]
}

func ExamplePermanent() {
	err := io.ErrUnexpectedEOF
	handle := func(msg *message.Message) error {
		switch string(msg.Payload) {
		case "malformed":
			return retry.Permanent(err) // no more retries
		case "throttled":
			return retry.After(err, time.Minute) // this retry's own delay
		case "not ready":
			return retry.Snooze(time.Minute) // come back later, spend no retry
		}
		return nil
	}
	fmt.Println(retry.IsPermanent(handle(message.NewMessage("1", []byte("malformed")))))
	// Output: true
}

func ExampleParse() {
	backoff, err := retry.Parse("Exponential(initial = 1h, max = 8h, retries = 5)")
	fmt.Println(backoff, err)
	// Output: exponential(initial=1h,multiplier=2,max=8h,retries=5) <nil>
}
