package browsertest

import (
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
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
	s.Park("orders", 1284, func(i int) scene.Letter {
		letter := scene.Letter{
			Handler: "billing", Age: time.Duration(1284-i)*7*time.Second + 2*time.Minute,
			Reason:  fmt.Sprintf("charge order %d: payment gateway: context deadline exceeded", 48211+i),
			Body:    fmt.Sprintf(`{"order_id":%d,"currency":"EUR","total":"84.50","lines":[{"sku":"MUG-204","quantity":2}]}`, 48211+i),
			Headers: amqp091.Table{"correlation_id": fmt.Sprintf("checkout-%d", 90377+i), "name": "OrderPlaced", "schema": int32(3)},
		}
		switch {
		case i%107 == 3:
			letter.Reason = "panic: runtime error: invalid memory address or nil pointer dereference\n\ngoroutine 88 [running]:"
		case i%21 == 2 && i < 600:
			letter.Reason = "decode OrderPlaced: json: cannot unmarshal string into field quantity of type int"
		case i%5 == 1:
			letter.Handler, letter.Reason = "inventory", fmt.Sprintf("reserve MUG-%d: warehouse is not accepting reservations", 200+i%9)
		}
		return letter
	})
	return s
}

func TestFindACauseAndSendItsMessagesBack(t *testing.T) {
	t.Parallel()
	s, b := shop(t), newBrowser(t)
	// A consumer that holds one message leaves a backlog to show.
	require.NoError(t, s.Channel.Qos(1, 0, false))
	_, err := s.Channel.Consume("orders", "", false, false, false, false, nil)
	require.NoError(t, err)

	b.do(chromedp.Navigate(s.Serve(console.Config{})))
	b.await("#queues .parked", "1,284")
	s.Fill("orders", 38, blank)
	b.await("#queues .node b", "37") // with no reload
	b.inspect("overview")

	b.follow("#queues .parked")
	b.await("#causes", "1,284 messages")
	b.await("#messages", "The first 50")
	b.await("#flow .parked", "1,284")
	b.inspect("queue")

	b.follow("#causes tbody tr:nth-child(3) a.mono")
	b.await("#messages", "of one cause")
	b.follow("#messages tbody a")
	b.await("#body", `"currency": "EUR"`)
	b.await(".history", "cannot unmarshal")
	b.inspect("message")
	b.follow("#message .button.bad")
	b.await("h1", "Delete 1 message?")
	b.follow("#confirm button")
	b.await("h1", "Deleted 1 message")

	b.follow("#job a.button")
	b.await("#causes", "1,283 messages")
	b.do(chromedp.SendKeys(chromedp.CSS("[name=error]"), "warehouse"))
	b.follow("[role=search] button")
	b.await("#causes", "250 messages")
	b.follow("#causes tbody .button.good")
	b.await("#confirm", "Replay 250 messages?")
	b.inspect("confirm")
	b.do(chromedp.SetValue(chromedp.CSS("#rate"), "500"))
	b.follow("#confirm button")
	b.await("h1", "Replayed 250 messages")
	b.inspect("job")
	s.AwaitDepth("orders", 37+250)
	s.AwaitDepth("orders.dlq", 1283-250)
}

func TestMessageContentStaysText(t *testing.T) {
	t.Parallel()
	const markup = `"></pre><b id="injected">bold</b><script>document.title = "ran"</script>`
	s, b := scene.New(t, markup), newBrowser(t)
	s.Park(markup, 1, func(int) scene.Letter {
		return scene.Letter{UUID: markup, Handler: markup, Reason: markup, Body: markup, Headers: amqp091.Table{markup: markup}}
	})
	b.do(chromedp.Navigate(s.Serve(console.Config{})))
	for _, step := range []struct {
		shows string
		next  chromedp.CSS
	}{{"#queues h2", ".parked"}, {"#messages", "#messages tbody a"}, {"#body", "#message .button.bad"}, {"#confirm", "#confirm a"}} {
		b.await(step.shows, markup)
		assert.True(t, b.holds(`!document.getElementById("injected") && document.title.endsWith("Millpond")`), step.shows)
		b.follow(step.next)
	}
}
