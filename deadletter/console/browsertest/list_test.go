package browsertest

import (
	"fmt"
	"slices"
	"testing"

	"github.com/chromedp/chromedp"
	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/deadletter/console/internal/scene"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestPageInAStableOrderAndChooseRows(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "orders")
	s.Park("orders", 120, func(i int) scene.Parked { return declined(i * 7 % 120) })
	var want []string
	for i := range 120 {
		want = append(want, declined(i).UUID)
	}
	w := open(t, s.Serve(console.Config{})+"?queue=orders")
	for page := range slices.Chunk(want, 50) {
		w.await("#messages", page[0])
		assert.Equal(t, page, w.texts("#messages .name"))
		if len(page) == 50 {
			w.follow("[rel=next]")
		}
	}
	w.inspect("last-page")

	// Ticks stay with their messages when a refresh moves the rows.
	w.click("[aria-label='Choose order-105']")
	w.click("[aria-label='Choose order-110']")
	_, err := s.Client.Source("orders").Purge(t.Context(), deadletter.Filter{IDs: []string{"order-101"}}, deadletter.PurgeOptions{})
	require.NoError(t, err)
	w.await("#messages", "101–119 of 119")
	w.follow("#chosen [value=replay]")
	w.await("#confirm", "Replay 2 messages?", "order-105", "order-110")
	w.follow("#confirm button")
	w.await("h1", "Replayed 2 messages")

	w.follow("#back")
	w.await("#messages", "101–117 of 117")
	w.click("#choose-all")
	w.follow("#chosen [value=purge]")
	w.await("h1", "Delete 17 messages?")
}

func TestTheFilterAndTheCauseAreNeverDroppedSilently(t *testing.T) {
	t.Parallel()
	s := orders(t, 5)
	s.Park("orders", 3, func(int) scene.Parked { return scene.Parked{Handler: "billing", Reason: "no stock"} })
	s.Park("orders", 2, func(int) scene.Parked { return scene.Parked{Handler: "mail", Reason: "bounced"} })
	w := open(t, s.Serve(console.Config{})+"?queue=orders")
	w.filter("handler", "billing")
	w.await("#causes", "Delete 8 matching")
	w.back()
	w.await("#causes", "Delete all 10")
	assert.Empty(t, evaluate[string](w, `document.forms.filter.handler.value`))

	w.filter("handler", "billing")
	w.follow("#causes tbody tr:nth-child(2) a.mono")
	w.filter("within", "2 hours")
	stillNarrowed := func() {
		t.Helper()
		w.await("#causes", "one cause", "Delete 3 matching")
		assert.Equal(t, "billing,2 hours", evaluate[string](w, `[document.forms.filter.handler.value, document.forms.filter.within.value].join()`))
	}
	stillNarrowed()
	w.follow("#messages tbody a")
	w.follow("#crumb")
	stillNarrowed()
	w.follow("#causes header .button.bad")
	w.await("#confirm", "Delete 3 messages?", "no stock", "2 hours")
	w.follow("#cancel")
	stillNarrowed()

	w.filter("within", "lately")
	w.await("#mistyped", `"lately" is not a time`)
	w.await("#messages", "no stock")
	assert.Empty(t, w.texts("main .button.bad"), "nothing may act on a filter that is not applied")
}

func TestEachFilterFindsItsMessage(t *testing.T) {
	t.Parallel()
	s := orders(t, 2)
	s.Park("orders", 1, func(int) scene.Parked {
		return scene.Parked{UUID: "sought", Reason: "boom", Body: `{"sku":"MUG-204"}`, Headers: amqp091.Table{"correlation_id": "checkout-7", "tenant": "acme"}}
	})
	m, err := s.Client.Source("orders").Get(t.Context(), "sought")
	require.NoError(t, err)
	w := open(t, s.Serve(console.Config{})+"?queue=orders")
	for _, box := range [][2]string{{"body", "mug-204"}, {"id", " Sought "}, {"id", m.ID}, {"correlation", "CHECKOUT-7"}, {"header", "tenant = acme"}} {
		w.filter(box[0], box[1])
		w.await("#messages")
		assert.Equal(t, []string{"sought"}, w.texts("#messages .name"), box)
		w.follow("#filter a")
	}
}

func TestOpenPagesFollowWhatOthersDo(t *testing.T) {
	t.Parallel()
	s := orders(t, 234)
	link := s.Serve(console.Config{}) + "?queue=orders"
	list, one := open(t, link), open(t, link)
	one.follow("#messages tbody a")
	one.await("#message", "order-000", "Parked")
	list.await("#causes", "234 messages, read")
	list.until(`/read \d+s ago/.test(document.getElementById("causes").innerText)`)
	list.await("#flow .parked", "234")

	s.Connect(deadletter.Config{URL: s.URL, NoDeliveryLimit: true}) // as the CLI would
	_, err := s.Client.Source("orders").Replay(t.Context(), deadletter.Filter{}, deadletter.ReplayOptions{})
	require.NoError(t, err)
	list.await("#causes", "Nothing is parked")
	assert.Equal(t, []string{"0"}, list.texts("#flow .parked b"))
	one.await("#message", "not parked here")
}

func TestTheOverviewPutsTroubleFirstAndKeepsFocus(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "a-healthy", "b-parked", "c-abandoned")
	s.Declare(scene.Scheme.DLQ("d-missing"))
	s.Park("b-parked", 1, declined)
	s.Fill("c-abandoned", 50, blank)
	_, err := s.Channel.Consume("a-healthy", "", true, false, false, false, nil)
	require.NoError(t, err)
	testenv.SetPolicy(t, s.URL, "tidy", `\.dlq$`, 0, testenv.Policy{"message-ttl": 86400000})

	w := open(t, s.Serve(console.Config{}))
	w.await("#harm", `policy "tidy" harms`)
	w.click("#harm summary")
	w.await("#harm", "--shield-only")
	assert.Equal(t, []string{"d-missing", "c-abandoned", "b-parked", "a-healthy"}, w.texts("#queues a"))
	for i, state := range []string{"Work queue missing", "No consumer", "Messages parked", "OK"} {
		w.await(fmt.Sprintf("#queues tbody tr:nth-child(%d)", i+1), state)
	}
	w.inspect("overview")
	w.emulate("light", 390, 800)
	assert.Less(t, evaluate[float64](w, `document.getElementById("queues").offsetHeight`), 330.0, "four queues on a phone")

	w.do(chromedp.Focus(chromedp.CSS("#queues tbody tr:nth-child(3) a")))
	_, err = s.Channel.QueueDelete("b-parked", false, false, false)
	require.NoError(t, err)
	w.await("#queues tbody tr", "b-parked") // the focused row has moved to the top
	w.await("#harm", "--shield-only")
	w.do(chromedp.KeyEvent("\r"))
	w.await("h1", "b-parked")
	w.await("#harm", "tidy")
}

func TestAManagementAPIThatIsDownLeavesTheRestOfThePage(t *testing.T) {
	t.Parallel()
	s := orders(t, 3)
	api := testenv.NewProxy(t, testenv.ManagementURL(t))
	s.Connect(deadletter.Config{URL: s.URL, ManagementURL: api.URL()})
	w := open(t, s.Serve(console.Config{})+"?queue=orders")
	w.await("#messages", "order-002")

	api.Refuse()
	w.await("#counts-error", "management API", "The counts below were taken")
	w.follow("#causes [href$='view=again']")
	w.await("#counts-error", "management API")
	w.await("#messages", "order-002")
	w.inspect("management-down")
	w.follow(".brand")
	w.await("#queues", "orders")

	api.Restore()
	w.until(`!document.getElementById("counts-error")`)
}
