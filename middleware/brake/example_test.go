package brake_test

import (
	"fmt"

	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/delivery"
)

func Example() {
	b, err := brake.New(brake.Config{Failures: 20}, func(o delivery.Outcome) { fmt.Println(o.Kind) })
	if err != nil {
		panic(err)
	}
	b.Pause()
	b.Resume()
	// Output:
	// paused
	// resumed
}
