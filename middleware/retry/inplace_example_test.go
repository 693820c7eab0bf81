package retry_test

import (
	"fmt"
	"time"

	"github.com/millpond-go/millpond/middleware/retry"
)

func ExamplePlace() {
	config := retry.Config{Wait: retry.InPlace, Backoff: retry.Steps(time.Second, 10*time.Second, time.Minute)}
	fmt.Println(len(config.Tiers()), "tiers")
	// Output: 0 tiers
}
