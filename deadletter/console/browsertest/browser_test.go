package browsertest

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testpond"
)

// chromium is the one process in which every test opens its windows.
var chromium context.Context

func TestMain(m *testing.M) {
	var path string
	for _, name := range []string{"google-chrome", "chromium-browser", "chromium"} {
		if found, err := exec.LookPath(name); err == nil {
			path = found
		}
	}
	if path == "" {
		log.Fatal("chromium is not on PATH")
	}
	ctx, cancel := chromedp.NewExecAllocator(context.Background(), append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path), chromedp.DisableGPU, chromedp.StartTimeout(testpond.Patience),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), chromedp.Flag("hide-scrollbars", true),
		chromedp.Flag("disable-background-networking", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-quic", true),
	)...)
	defer cancel()
	chromium, cancel = chromedp.NewContext(ctx)
	defer cancel()
	if err := chromedp.Do(chromium); err != nil {
		log.Panic(err)
	}
	m.Run()
}

type window struct {
	t   *testing.T
	ctx context.Context
}

// open fails the test on any script error, failed request or breach of the content policy,
// unless the browser's complaint holds one of the expected texts.
func open(t *testing.T, url string, expected ...string) window {
	ctx, cancel := context.WithTimeout(chromium, 4*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx, chromedp.WithNewWindow(true))
	w := window{t, ctx}
	messages, done := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for message, err := range messages {
			if err != nil {
				return
			}
			if !slices.ContainsFunc(expected, func(text string) bool { return strings.Contains(message.String(), text) }) {
				assert.Fail(t, "the browser complained", message.String())
			}
		}
	}()
	t.Cleanup(func() { cancel(); <-done })
	w.emulate("light", 1280, 900)
	w.do(chromedp.Navigate(url))
	return w
}

func (w window) do(steps ...chromedp.Action[chromedp.Void]) {
	w.t.Helper()
	require.NoError(w.t, chromedp.Do(w.ctx, steps...))
}

func (w window) emulate(scheme string, width, height int64) {
	w.do(chromedp.EmulateViewport(width, height))
	_, err := chromedp.Call(w.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	require.NoError(w.t, err)
}

func (w window) click(selector string) {
	w.t.Helper()
	w.await(selector)
	w.do(chromedp.Click(chromedp.CSS(selector)))
}

// follow clicks a link or a button, and waits for the next page.
func (w window) follow(selector string) {
	w.t.Helper()
	w.await(selector)
	_, err := chromedp.RunResponse(w.ctx, chromedp.Click(chromedp.CSS(selector)))
	require.NoError(w.t, err)
}

// submitTwice is a double click on a slow link: the form is sent twice, and only the second answer is shown.
func (w window) submitTwice(form, button string) {
	w.t.Helper()
	require.True(w.t, evaluate[bool](w, fmt.Sprintf(
		`(form => fetch(form.action, {method: "POST", body: new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, value.replaceAll("\n", "\r\n")]))}))(document.forms[%q]).then(r => r.ok)`, form)))
	w.follow(button)
}

// back presses Back. A page from the browser's cache fires no load event to wait for.
func (w window) back() {
	w.t.Helper()
	from := evaluate[string](w, "location.href")
	evaluate[bool](w, "setTimeout(() => history.back()) > 0")
	w.until(fmt.Sprintf(`location.href !== %q && document.readyState === "complete"`, from))
}

func (w window) fill(selector, value string) {
	w.t.Helper()
	w.await(selector)
	evaluate[string](w, fmt.Sprintf("document.querySelector(%q).value = %q", selector, value))
}

// filter fills in one box of the filter form, and applies it.
func (w window) filter(name, value string) {
	w.t.Helper()
	w.fill("#filter [name="+name+"]", value)
	w.follow("#filter button")
}

// await waits until an element is there and holds every text.
func (w window) await(selector string, texts ...string) {
	w.t.Helper()
	require.EventuallyWithT(w.t, func(c *assert.CollectT) {
		shown, err := chromedp.Run(w.ctx, chromedp.Evaluate[string](fmt.Sprintf("document.querySelector(%q).innerText", selector)))
		assert.NoError(c, err, selector)
		for _, text := range texts {
			assert.Contains(c, shown, text)
		}
	}, testpond.Patience, 5*testpond.Tick)
}

func (w window) until(expression string) {
	w.t.Helper()
	require.Eventually(w.t, func() bool {
		holds, _ := chromedp.Run(w.ctx, chromedp.Evaluate[bool](expression))
		return holds
	}, testpond.Patience, 5*testpond.Tick, expression)
}

func evaluate[T any](w window, expression string) T {
	w.t.Helper()
	value, err := chromedp.Run(w.ctx, chromedp.Evaluate[T](expression, chromedp.EvalAwaitPromise))
	require.NoError(w.t, err)
	return value
}

// texts returns the text of each element that matches.
func (w window) texts(selector string) []string {
	w.t.Helper()
	return evaluate[[]string](w, fmt.Sprintf("[...document.querySelectorAll(%q)].map(e => e.innerText)", selector))
}

// clipped lists the elements whose content is cut off or that leave the window.
const clipped = `[document.documentElement, ...document.querySelectorAll("main :not(pre, input, textarea, progress)")].filter(e =>
	e.getBoundingClientRect().right > innerWidth ||
	(getComputedStyle(e).overflow !== "visible" && (e.scrollWidth > e.clientWidth || e.scrollHeight > e.clientHeight))
).map(e => e.cloneNode().outerHTML)`

// inspect checks that the page fits a phone, a tablet and a desktop, and saves each if asked to.
func (w window) inspect(name string) {
	w.t.Helper()
	for _, view := range []struct {
		scheme        string
		width, height int64
	}{{"dark", 390, 1900}, {"light", 840, 1200}, {"light", 1280, 1000}} {
		w.emulate(view.scheme, view.width, view.height)
		assert.Empty(w.t, evaluate[[]string](w, clipped), "%s at %d pixels", name, view.width)
		if dir := os.Getenv("MILLPOND_SCREENSHOTS"); dir != "" {
			picture, err := chromedp.Run(w.ctx, chromedp.CaptureScreenshot())
			require.NoError(w.t, err)
			require.NoError(w.t, os.WriteFile(filepath.Join(dir, fmt.Sprintf("%s-%d.png", name, view.width)), picture, 0o644))
		}
	}
}
