package console_test

import (
	"fmt"
	"html"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/deadletter/console"
	"github.com/millpond-go/millpond/deadletter/console/internal/scene"
	"github.com/millpond-go/millpond/internal/test/testenv"
	"github.com/millpond-go/millpond/internal/test/testpond"
)

func send(t *testing.T, request *http.Request) (*http.Response, string) {
	t.Helper()
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response, string(body)
}

func request(t *testing.T, method, link, form string) *http.Request {
	t.Helper()
	r, err := http.NewRequest(method, link, strings.NewReader(form))
	require.NoError(t, err)
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	return r
}

// await reloads a page, as its script would, until it holds every text.
func await(t *testing.T, link string, texts ...string) (page string) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		_, page = send(t, request(t, http.MethodGet, link, ""))
		for _, text := range texts {
			assert.Contains(c, page, text)
		}
	}, testpond.Patience, 5*testpond.Tick)
	return page
}

// linkTo returns a page's first link to a view.
func linkTo(t *testing.T, page, view string) string {
	t.Helper()
	match := regexp.MustCompile(`href="(\?[^"]*view=` + view + `)"`).FindStringSubmatch(page)
	require.NotNil(t, match, page)
	return html.UnescapeString(match[1])
}

// formOf returns a page's inputs, as a browser would send them.
func formOf(page string) url.Values {
	form := url.Values{}
	for _, input := range regexp.MustCompile(`name="(\w+)" value="([^"]*)"`).FindAllStringSubmatch(page, -1) {
		form.Set(input[1], html.UnescapeString(input[2]))
	}
	return form
}

// submit confirms what a page asks, and returns the URL that this leads to.
func submit(t *testing.T, link string, form url.Values) string {
	t.Helper()
	response, page := send(t, request(t, http.MethodPost, link, form.Encode()))
	require.Equal(t, http.StatusOK, response.StatusCode, page)
	return response.Request.URL.String()
}

func declined(i int) scene.Parked {
	return scene.Parked{Handler: "billing", Reason: fmt.Sprintf("card %d declined", i), Age: time.Minute}
}

func TestTheGuards(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "orders", "private")
	s.Park("orders", 2, declined)
	open := s.Serve(console.Config{Queues: []string{"orders"}, Hosts: []string{"Ops.example.com"}})
	readOnly := s.Serve(console.Config{ReadOnly: true})
	const purge, counted = "?queue=orders&view=purge", "count=2&asof=2100-01-01T00:00:00Z&counted=2100-01-01T00:00:00Z"

	for name, c := range map[string]struct {
		method, link, form, host, site string
		status                         int
		text                           string
	}{
		"localhost":           {method: "GET", link: open, host: "localhost:9", status: 200, text: "orders"},
		"an IPv6 address":     {method: "GET", link: open, host: "[::1]:9", status: 200},
		"a listed host":       {method: "GET", link: open, host: "ops.example.com:443", status: 200},
		"another host":        {method: "GET", link: open, host: "pond.example.com", status: 403, text: `Hosts: []string{"pond.example.com"}`},
		"a cross-site post":   {method: "POST", link: open + purge, form: "count=2", site: "cross-site", status: 403},
		"a same-site post":    {method: "POST", link: open + purge, form: "count=2", site: "same-site", status: 403},
		"a get only asks":     {method: "GET", link: open + purge + "&count=2", status: 200},
		"a read-only post":    {method: "POST", link: readOnly + purge, form: "count=2", status: 403, text: "read-only"},
		"an unlisted queue":   {method: "GET", link: open + "?queue=private", status: 404, text: "no queue named"},
		"an unknown queue":    {method: "GET", link: readOnly + "?queue=nope", status: 404, text: "no queue named"},
		"no count":            {method: "POST", link: open + purge, form: "count=0", status: 400, text: "whole number"},
		"no time of counting": {method: "POST", link: open + purge, form: "count=2", status: 400, text: "RFC 3339"},
		"no rate":             {method: "POST", link: open + "?queue=orders&view=replay", form: counted + "&rate=NaN", status: 400, text: "per second"},
		"a bad time":          {method: "POST", link: open + purge + "&within=lately", form: counted, status: 400, text: "is not a time"},
		"a file not an asset": {method: "GET", link: open + "?asset=../templates/queue.html", status: 404},
		"a read-only pause":   {method: "POST", link: readOnly + "?queue=orders&view=pause", status: 403, text: "read-only"},
		"waking the parked":   {method: "POST", link: open + "?queue=orders&view=wake", form: counted, status: 404},
		"another method":      {method: "DELETE", link: open + purge, status: 405},
	} {
		r := request(t, c.method, c.link, c.form)
		r.Host = c.host
		r.Header.Set("Sec-Fetch-Site", c.site)
		response, page := send(t, r)
		assert.Equal(t, c.status, response.StatusCode, name)
		assert.Contains(t, page, c.text, name)
		assert.Contains(t, response.Header.Get("Content-Security-Policy"), "default-src 'none'", name)
	}
	page := await(t, readOnly+"?queue=orders", "card # declined", "2 messages", "Read-only")
	assert.NotRegexp(t, "view=(replay|purge|pause)", page)
	s.AwaitDepth("orders.dlq", 2)

	_, err := console.New(s.Client, console.Config{Hosts: []string{"https://ops.example.com"}})
	assert.ErrorContains(t, err, "no scheme")
}

func TestConcurrentPagesAreAllWhole(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "orders")
	s.Park("orders", 300, declined)
	root := s.Serve(console.Config{})
	var visitors sync.WaitGroup
	for _, filter := range []string{"", "", "", "&error=card", "&handler=billing", "&within=1h"} {
		visitors.Go(func() {
			page := await(t, root+"?queue=orders"+filter, "Failures by cause", "1–50 of 300")
			assert.Contains(t, page, "300 messages")
			assert.NotContains(t, page, "Someone else")
		})
	}
	visitors.Wait()
}

func TestAPurgeSparesWhatWasParkedAfterTheCount(t *testing.T) {
	t.Parallel()
	s := scene.New(t, "orders")
	s.Park("orders", 2, declined)
	s.Fill("orders.dlq", 1, func(int) amqp091.Publishing { return amqp091.Publishing{} }) // with no parking time
	root := s.Serve(console.Config{})
	link := root + "?queue=orders&view=purge"
	form := formOf(await(t, link, "Delete 3 messages?"))

	s.Park("orders", 1, func(int) scene.Parked { return scene.Parked{UUID: "newcomer", Reason: "boom"} })
	_, err := s.Client.Source("orders").Purge(t.Context(), deadletter.Filter{Handler: "billing", Limit: 1}, deadletter.PurgeOptions{})
	require.NoError(t, err)

	await(t, submit(t, link, form), "Deleted 2 of 3 messages", "The other 1 had left the queue")
	await(t, root+"?queue=orders", "newcomer", "1 message,")
}

func TestAwkwardBodiesMakeSmallPagesAndWholeDownloads(t *testing.T) {
	t.Parallel()
	const queue = "a/b & c?"
	s := scene.New(t, queue)
	root := s.Serve(console.Config{})
	bodies := map[string][2]string{
		"large":  {`["` + strings.Repeat("é", 1<<19) + `"]`, "JSON · 1.0 MiB"},
		"binary": {strings.Repeat("\x00\xff", 1<<19), "00 ff 00 ff"},
		"deep":   {strings.Repeat("[", 9000) + strings.Repeat("]", 9000), "text · "},
		"empty":  {"", "Empty"},
	}
	for id, body := range bodies {
		s.Park(queue, 1, func(int) scene.Parked { return scene.Parked{UUID: id, Reason: "boom", Body: body[0]} })
	}
	for id, body := range bodies {
		list := await(t, root+"?"+url.Values{"queue": {queue}, "id": {id}}.Encode(), "view=message")
		page := await(t, root+linkTo(t, list, "message"), body[1])
		assert.Less(t, len(page), 100<<10, id)
		response, download := send(t, request(t, http.MethodGet, root+linkTo(t, page, "body"), ""))
		assert.True(t, download == body[0], id)
		assert.Equal(t, "application/octet-stream", response.Header.Get("Content-Type"))
	}
	await(t, root+"?id=gone&queue="+url.QueryEscape(queue), "No parked message matches")
	await(t, root+"?view=message&message=gone&queue="+url.QueryEscape(queue), "not parked here")
}

func TestAFailureIsShownWithoutItsPassword(t *testing.T) {
	t.Parallel()
	management, err := url.Parse(testenv.ManagementURL(t))
	require.NoError(t, err)
	management.User = url.UserPassword("nobody", "hunter2")
	client, err := deadletter.Open(deadletter.Config{URL: testenv.AMQPURL(t), ManagementURL: management.String()})
	require.NoError(t, err)
	defer client.Close()
	c, err := console.New(client, console.Config{})
	require.NoError(t, err)
	defer c.Close()
	server := httptest.NewServer(c)
	defer server.Close()

	assert.NotContains(t, await(t, server.URL+"/with/no/slash", "Cannot count the messages"), "hunter2")
}

func TestMessagesOfNoKnownQueueCanBeFound(t *testing.T) {
	t.Parallel()
	s := scene.New(t)
	root := s.Serve(console.Config{})
	await(t, root, "No queues yet")
	s.Declare(scene.Scheme.CatchAll())
	s.Fill(scene.Scheme.CatchAll().Name, 2, func(int) amqp091.Publishing { return amqp091.Publishing{} })
	await(t, root, `<a href="?queue=millpond">2 messages</a>`)
	list := await(t, root+"?queue=millpond", "belong to no known queue", "2 messages", "view=message")
	await(t, root+linkTo(t, list, "message"), "no reason was recorded")

	link := root + "?queue=millpond&view=replay"
	form := formOf(await(t, link, "Replay 2 messages?", "with no known destination"))
	assert.NotContains(t, await(t, submit(t, link, form), "Replayed 0 of 2 messages", "stay parked"), "handled twice")
}
