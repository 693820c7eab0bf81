package browsertest

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/chromedp/chromedp"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/deadletter/console/internal/scene"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/internal/wire"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/retry"
)

const operationID = `new URLSearchParams(location.search).get("operation")`

// replaySlowly confirms the replay that a window asks about, and waits until it is under way.
func replaySlowly(w window, rate string) {
	w.t.Helper()
	w.fill("#rate", rate)
	w.follow("#confirm button")
	w.until(`document.querySelector("progress").value > 0`)
}

func TestConfirmingTwiceLeadsToTheOneOperation(t *testing.T) {
	t.Parallel()
	link := orders(t, 20).Serve(console.Config{}) + "?queue=orders&view=purge"
	first, second := open(t, link), open(t, link)
	first.await("h1", "Delete 20 messages?")
	second.await("h1", "Delete 20 messages?")

	first.submitTwice("confirm", "#confirm button")
	second.follow("#confirm button")
	for _, w := range []window{first, second} {
		w.await("#operation", "Deleted 20 messages", "nothing new was started")
	}
	second.follow("#to-operations")
	assert.Len(t, second.texts("#operations li"), 1)
}

func TestStopEndsOnlyItsOwnOperation(t *testing.T) {
	t.Parallel()
	s := orders(t, 200)
	link := s.Serve(console.Config{}) + "?queue=orders&view=replay"
	mine, theirs := open(t, link), open(t, link+"&handler=billing")
	theirs.await("h1", "Replay 200 messages?")
	replaySlowly(mine, "2")
	theirs.fill("#rate", "2")
	theirs.follow("#confirm button")
	theirs.await("#ahead", "waits for an earlier operation")
	assert.NotEqual(t, evaluate[string](mine, operationID), evaluate[string](theirs, operationID))

	// Stop keeps the keyboard's focus while the progress moves.
	stop := evaluate[string](mine, `document.getElementById("stop").focus(), document.getElementById("stop").form.action`)
	evaluate[float64](mine, `window.before = document.querySelector("progress").value`)
	mine.until(`document.querySelector("progress").value > before`)
	mine.do(chromedp.KeyEvent("\r"))
	mine.await("#operation", "Stopped")

	theirs.until(`document.querySelector("progress").value > 0`)
	assert.True(t, evaluate[bool](mine, `fetch("`+stop+`", {method: "POST"}).then(r => r.ok)`), "Stop on an old page")
	evaluate[float64](theirs, `window.before = document.querySelector("progress").value`)
	theirs.until(`document.querySelector("progress").value > before + 2`)
	theirs.follow("#stop")
	theirs.await("#operation", "Stopped")
	s.AwaitDepth("orders.dlq", 200-testenv.Depth(t, s.URL, "orders"))
}

func TestAReplayLeadsToWhatFailedAgainAndWarnsOfARepeat(t *testing.T) {
	t.Parallel()
	s := scene.New(t)
	r := testpond.New(t, millpond.Config{AMQP: testpond.QueueConfig(s.URL, "classic")})
	var calls testpond.Calls
	var hopeless atomic.Value
	r.Handle(1, func(msg *message.Message) error {
		if string(msg.Payload) == "hopeless" {
			hopeless.Store(msg.UUID)
		}
		if calls.Add(msg) == 1 || msg.UUID == hopeless.Load() {
			return retry.Permanent(assert.AnError)
		}
		return nil
	})
	r.Send(r.Queue, "hopeless", "mended")
	r.Await(delivery.Parked, 2)

	w := open(t, s.Serve(console.Config{})+"?view=replay&queue="+r.Queue)
	w.await("#confirm", "Replay 2 messages?")
	w.follow("#confirm button")
	w.await("#failed-again", "1 message failed again", hopeless.Load().(string))
	w.inspect("operation")
	w.follow("#failed-again a")
	w.await("#message", "hopeless", "Why it was parked")

	w.back()
	w.back()
	w.await("#confirm", "Replay 1 message?", "The same was asked", "failed again: 1 of 1")
	w.inspect("confirm-again")
	w.follow("#confirm button")
	r.Await(delivery.Parked, 4)
}

func TestALostConnectionIsExplainedAndLeavesATrace(t *testing.T) {
	t.Parallel()
	s := orders(t, 300)
	proxy := testenv.NewProxy(t, s.URL)
	s.Connect(deadletter.Config{URL: proxy.URL(), ManagementURL: testenv.ManagementURL(t)})
	w := open(t, s.Serve(console.Config{User: func(*http.Request) string { return "on-call" }})+"?queue=orders&view=replay&error=card")
	replaySlowly(w, "5")
	// Past the first small batches, a message that was sent stays unacked for seconds.
	w.until(`document.querySelector("progress").value > 9`)
	proxy.Stall()
	w.await("#stall", "Nothing is moving: the broker has not answered")

	w.follow(".brand")
	proxy.Cut()
	proxy.Restore()
	w.await("#to-operations", "1 failed")
	w.follow("#to-operations")
	w.await("#operations li", "of 300 messages", "Failed", "orders", "Error contains card", "on-call", "handled twice")
	w.inspect("operations")
	w.follow("#operations a")
	w.await("#doubt", "went out but could not be removed")
	assert.Eventually(t, func() bool { // the page reads the DLQ, which hides its messages for a moment
		return testenv.Depth(t, s.URL, "orders")+testenv.Depth(t, s.URL, "orders.dlq") > 300
	}, testpond.Patience, 5*testpond.Tick, "the warning is true")
}

func TestPagesRecoverWhenTheConsoleRestarts(t *testing.T) {
	t.Parallel()
	s := orders(t, 200)
	var current atomic.Pointer[console.Console]
	current.Store(s.Console(console.Config{}))
	root := s.Mount(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if c := current.Load(); c != nil {
			c.ServeHTTP(w, r)
		} else {
			http.Error(w, "down", http.StatusBadGateway)
		}
	}))
	overview, w := open(t, root, "502"), open(t, root+"?queue=orders&view=replay", "502", "404")
	replaySlowly(w, "2")

	require.NoError(t, current.Swap(nil).Close())
	w.await("nav", "Not connected")
	overview.await("nav", "Not connected")
	current.Store(s.Console(console.Config{}))
	w.await("#error", "it has restarted")
	overview.until(`!document.querySelector("nav").innerText.includes("Not connected")`)
	w.follow("#error a")
	w.await("#causes", "card declined")
}

func TestATimeFilterHoldsStillBetweenTheCountAndTheOperation(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "orders")
	root := s.Serve(console.Config{})
	w := open(t, root)
	const margin = 5 * time.Second
	s.Park("orders", 20, func(i int) scene.Parked {
		return scene.Parked{Reason: "boom", Age: time.Duration(i%2) * (time.Hour - margin)}
	})
	aged := time.After(margin)
	w.do(chromedp.Navigate(root + "?queue=orders&view=purge&within=1h"))
	w.await("#confirm button")
	counted := evaluate[int](w, "Number(document.forms.confirm.count.value)") // 20, unless the machine is very slow
	<-aged
	w.follow("#confirm button")
	w.await("h1", fmt.Sprintf("Deleted %d messages", counted))
	s.AwaitDepth("orders.dlq", 20-counted)
}

func TestAReplaySaysWhereAnOutputGoes(t *testing.T) {
	t.Parallel()
	s := orders(t, 2)
	s.Fill("orders.dlq", 1, func(int) amqp091.Publishing {
		p := wire.Copy(amqp091.Delivery{Exchange: "events", RoutingKey: "invoice.sent"}, delivery.Record{Queue: "orders", Reason: "unroutable", Parked: time.Now()})
		p.Headers[wire.HeaderOutput] = "true"
		return p
	})
	w := open(t, s.Serve(console.Config{})+"?queue=orders&view=replay")
	w.await("#confirm", "1 output that a handler returned", `2 to queue "orders"`, `1 to exchange "events" with key "invoice.sent"`)
}
