package browsertest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/rig"
)

type browser struct {
	t   *testing.T
	ctx context.Context
}

// newBrowser fails the test on any script error, failed request or breach of the content policy.
func newBrowser(t *testing.T) browser {
	var path string
	for _, name := range []string{"google-chrome", "chromium-browser", "chromium"} {
		if found, err := exec.LookPath(name); err == nil {
			path = found
		}
	}
	require.NotEmpty(t, path, "chromium is not on PATH")
	ctx, cancel := context.WithTimeout(context.Background(), 4*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path), chromedp.DisableGPU, chromedp.StartTimeout(rig.Patience),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), chromedp.Flag("hide-scrollbars", true),
		chromedp.Flag("disable-background-networking", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-quic", true),
	)...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	b := browser{t, ctx}
	messages, done := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for message, err := range messages {
			if err != nil {
				return
			}
			assert.Fail(t, "the browser complained", message.String())
		}
	}()
	t.Cleanup(func() { cancel(); <-done })
	b.look("light", 1280, 900)
	return b
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, steps...))
}

func (b browser) look(scheme string, width, height int64) {
	b.do(chromedp.EmulateViewport(width, height))
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	require.NoError(b.t, err)
}

// follow clicks a link or a button, and waits for the next page.
func (b browser) follow(selector chromedp.CSS) {
	b.t.Helper()
	_, err := chromedp.RunResponse(b.ctx, chromedp.Click(selector))
	require.NoError(b.t, err)
}

func (b browser) await(selector, text string) {
	b.t.Helper()
	require.EventuallyWithT(b.t, func(c *assert.CollectT) {
		shown, err := chromedp.Run(b.ctx, chromedp.Evaluate[string](fmt.Sprintf("document.querySelector(%q).innerText", selector)))
		assert.NoError(c, err)
		assert.Contains(c, shown, text)
	}, rig.Patience, 5*rig.Tick)
}

func (b browser) holds(expression string) bool {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool](expression))
	require.NoError(b.t, err)
	return value
}

// inspect checks that the page fits a wide window and a phone, and saves both if asked to.
func (b browser) inspect(name string) {
	b.t.Helper()
	dir := os.Getenv("MILLPOND_SCREENSHOTS")
	for _, view := range []struct {
		scheme        string
		width, height int64
	}{{"dark", 400, 1300}, {"dark", 1280, 900}, {"light", 1280, 900}} {
		b.look(view.scheme, view.width, view.height)
		assert.True(b.t, b.holds(`[document.documentElement, ...document.querySelectorAll(".card")].every(e => e.scrollWidth <= e.clientWidth)`),
			"%s overflows at %d pixels", name, view.width)
		if dir != "" {
			picture, err := chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
			require.NoError(b.t, err)
			require.NoError(b.t, os.WriteFile(filepath.Join(dir, fmt.Sprintf("%s-%s-%d.png", name, view.scheme, view.width)), picture, 0o644))
		}
	}
}
