package poison_test

import (
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/millpond-go/millpond/middleware/poison"
)

// Alone, the middleware acts on the first failure.
func Example() {
	middleware, err := poison.New(poison.Config{Action: poison.Discard})
	if err != nil {
		panic(err)
	}
	handler := middleware(func(*message.Message) ([]*message.Message, error) {
		return nil, errors.New("image is gone")
	})
	_, err = handler(message.NewMessage("1", nil))
	fmt.Println(err)
	// Output: <nil>
}
