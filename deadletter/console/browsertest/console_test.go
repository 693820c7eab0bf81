package browsertest

import (
	"fmt"
	"strings"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/deadletter/console/internal/scene"
)

func blank(int) amqp091.Publishing { return amqp091.Publishing{} }

// shop is a service on a bad day.
func shop(t *testing.T) *scene.Scene {
	s := scene.New(t, "orders", "emails")
	for delay, n := range map[time.Duration]int{time.Second: 0, 10 * time.Second: 0, time.Minute: 14, 10 * time.Minute: 86, time.Hour: 203} {
		tier := scene.Scheme.Tier("orders", delay, 0)
		s.Declare(tier)
		s.Fill(tier.Name, n, blank)
	}
	s.Declare(scene.Scheme.Tier("emails", 5*time.Minute, 0))
	s.Park("orders", 1284, func(i int) scene.Parked {
		parked := scene.Parked{
			Handler: "billing", Age: time.Duration(1284-i)*7*time.Second + 2*time.Minute,
			Reason:  fmt.Sprintf("charge order %d: payment gateway: context deadline exceeded", 48211+i),
			Body:    fmt.Sprintf(`{"order_id":%d,"currency":"EUR","total":"84.50","lines":[{"sku":"MUG-204","quantity":2}]}`, 48211+i),
			Headers: amqp091.Table{"correlation_id": fmt.Sprintf("checkout-%d", 90377+i), "name": "OrderPlaced", "schema": int32(3)},
		}
		switch {
		case i%107 == 3:
			parked.Reason = "panic: runtime error: invalid memory address or nil pointer dereference\n\ngoroutine 88 [running]:"
		case i%21 == 2 && i < 600:
			parked.Reason = "decode OrderPlaced: json: cannot unmarshal string into field quantity of type int"
		case i%5 == 1:
			parked.Handler, parked.Reason = "inventory", fmt.Sprintf("reserve MUG-%d: warehouse is not accepting reservations", 200+i%9)
		}
		return parked
	})
	return s
}

func declined(i int) scene.Parked {
	return scene.Parked{UUID: fmt.Sprintf("order-%03d", i), Handler: "billing", Reason: "card declined", Age: time.Hour - time.Duration(i)*time.Second}
}

// orders is a queue with n declined orders parked.
func orders(t *testing.T, n int) *scene.Scene {
	s := scene.New(t, "orders")
	s.Park("orders", n, declined)
	return s
}

func TestFindACauseAndSendItsMessagesBack(t *testing.T) {
	t.Parallel()
	s := shop(t)
	// A consumer that holds one message leaves a backlog to show.
	require.NoError(t, s.Channel.Qos(1, 0, false))
	_, err := s.Channel.Consume("orders", "", false, false, false, false, nil)
	require.NoError(t, err)

	w := open(t, s.Serve(console.Config{}))
	w.await("#queues tbody tr", "orders", "1,284")
	s.Fill("orders", 38, blank)
	w.await("#queues tbody tr", "37") // with no reload

	w.follow("#queues a")
	w.await("#causes", "1,284 messages")
	w.await("#flow .parked", "1,284")
	w.inspect("queue")

	w.follow("#causes tbody tr:nth-child(3) a.mono")
	w.await("#causes", "one cause", "29 messages")
	w.follow("#messages tbody a")
	w.await("#body", `"currency": "EUR"`)
	w.await(".history", "cannot unmarshal")
	w.inspect("message")
	name := w.texts("h1")[0]
	w.follow("#message .button.bad")
	w.await("#confirm", "Delete 1 message?", name, "cannot unmarshal")
	w.follow("#confirm button")
	w.await("#operation", "Deleted 1 message", name)

	w.follow("#back")
	w.await("#causes", "28 messages")
	w.follow("#causes header .tag")
	w.filter("error", "warehouse")
	w.await("#causes", "250 messages")
	w.follow("#causes tbody .button.good")
	w.await("#confirm", "Replay 250 messages?", `250 to queue "orders"`)
	w.inspect("confirm")
	w.fill("#rate", "0.1")
	w.click("#full-speed")
	w.follow("#confirm button")
	w.await("#operation", "Replayed 250 messages", "Full speed")
	s.AwaitDepth("orders", 37+250)
	s.AwaitDepth("orders.dlq", 1283-250)
}

func TestMessageContentStaysText(t *testing.T) {
	t.Parallel()
	const markup = `"></pre><b id="injected">bold</b><script>document.title = "ran"</script>`
	s := scene.New(t, markup)
	s.Park(markup, 1, func(int) scene.Parked {
		return scene.Parked{UUID: markup, Handler: markup, Reason: markup, Body: markup, Headers: amqp091.Table{markup: markup}}
	})
	w := open(t, s.Serve(console.Config{}))
	for _, step := range [][2]string{
		{"#queues", "#queues a"}, {"#messages", "#messages tbody a"}, {"#body", "#message .button.bad"},
		{"#confirm", "#confirm button"}, {"#operation", "#to-operations"}, {"#operations", ".brand"},
	} {
		w.await(step[0], markup)
		assert.True(t, evaluate[bool](w, `!document.getElementById("injected") && document.title.endsWith("Millpond")`), step[0])
		assert.NotContains(t, strings.ToLower(w.texts("body")[0]), "purge", "the buttons say Delete")
		w.follow(step[1])
	}
}

func TestAMessagePageShowsBytesAndSaysWhatIsMissing(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "orders")
	s.Park("orders", 2, func(i int) scene.Parked {
		return scene.Parked{UUID: fmt.Sprint("order/", i), Reason: "boom", Body: "{}", Retries: 4 + i, Headers: amqp091.Table{"digest": []byte{0xff, 0xfe}}}
	})
	w := open(t, s.Serve(console.Config{})+"?queue=orders&id=order/0")
	w.follow("#messages tbody a")
	w.await("#headers", "0xfffe")
	assert.NotContains(t, w.texts(".history")[0], "dropped", "all five are there")
	assert.Equal(t, "attachment; filename=order_0.json",
		evaluate[string](w, `fetch(document.querySelector("[href$='view=body']").href).then(r => r.headers.get("Content-Disposition"))`))

	w.follow("#crumb")
	w.filter("id", "order/1")
	w.follow("#messages tbody a")
	w.await(".history", "Earlier failures were dropped")
}

func TestCausesThatDifferOnlyAtTheEndAreShownWhole(t *testing.T) {
	t.Parallel()
	queue := strings.Repeat("orders.", 12)
	s := scene.New(t, queue)
	s.Park(queue, 2, func(i int) scene.Parked {
		return scene.Parked{
			Handler: "github.com/acme/shop/internal/billing.(*InvoiceProjection).HandleOrderPlacedAndReserveStock",
			Reason:  strings.Repeat("handle OrderPlaced: charge customer: ", 6) + []string{"connection refused", "card expired"}[i],
		}
	})
	w := open(t, s.Serve(console.Config{})+"?queue="+queue)
	w.await("#causes", "connection refused", "card expired")
	w.inspect("long-names")
}
