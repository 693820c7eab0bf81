package upgrade

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAWaitingRetryGoesOnWithItsSchedule(t *testing.T) {
	for name, jitter := range map[string]string{"in a tier": "-jitter=0", "in the ladder": "-jitter=0.2"} {
		t.Run(name, func(t *testing.T) {
			d := newDeployment(t)
			flags := []string{"-backoff=2s,10ms", "-failures=9", jitter}
			old := d.start(first, append(flags, "-pause-after=1")...)
			d.send(order("a"))
			wait := old.await("retried", 1)[0].Delay
			old.stop()

			current := d.start(today, flags...)
			current.await("parked", 1)
			calls := slices.Concat(old.seen("call"), current.seen("call"))
			require.Len(t, calls, 3)
			assert.Len(t, old.seen("call"), 1)
			assert.GreaterOrEqual(t, calls[1].Time.Sub(calls[0].Time), wait)
			parked := d.parked()
			require.Len(t, parked, 1)
			require.Len(t, parked[0].History, 3)
			assert.Equal(t, "bank is down, attempt 1", parked[0].History[0].Error)
			assert.True(t, parked[0].FirstFailed.Before(old.seen("retried")[0].Time))
			for i, call := range calls {
				assert.Equal(t, []any{i, calls[0].Content}, []any{call.Retry, call.Content})
			}
		})
	}
}

func TestADelayedPublishArrivesWholeAndNotEarly(t *testing.T) {
	d := newDeployment(t)
	current := d.start(today)
	const wait = 3210 * time.Millisecond
	publishDelayed := func(in *instance) *message.Message {
		msg := message.NewMessage("reminder", []byte("\x00\xff"))
		msg.Metadata.Set("tenant", "é")
		delay.Message(msg, delay.For(wait))
		in.publish("orders", msg)
		return msg
	}
	old := d.start(first, "-queue=")
	sent := time.Now()
	msg := publishDelayed(old)
	old.stop()

	call := current.await("call", 1)[0]
	assert.GreaterOrEqual(t, call.Time.Sub(sent), wait)
	assert.Equal(t, msg.UUID, call.UUID)
	for _, part := range []string{`["\x00\xff" map[`, `"tenant":"é"`, `"" "orders"`} {
		assert.Contains(t, call.Content, part)
	}
	assert.NotContains(t, call.Content, "millpond-delay")

	publishDelayed(current) // declares the same rungs and exit again
	current.await("handled", 2)
}

func TestTheCommandSeesAndWakesWaitingRetries(t *testing.T) {
	for name, jitter := range map[string]string{"in a tier": "-jitter=0", "in the shared ladder": "-jitter=0.001"} {
		t.Run(name, func(t *testing.T) {
			d := newDeployment(t)
			old := d.start(first, "-failures=1", jitter)
			d.send(order("a"), order("b"), order("c"))
			due := map[string]time.Time{}
			for _, e := range old.await("retried", 3) {
				due[e.UUID] = e.Time.Add(e.Delay)
			}
			reminder := message.NewMessage("reminder", nil)
			delay.Message(reminder, delay.For(time.Hour+time.Minute))
			old.publish("orders", reminder)
			old.stop()
			current := d.start(today, "-failures=1", jitter)

			var listed []string
			for text := range strings.Lines(d.millpond(today, "waiting", "list", "orders", "--json")) {
				var line struct {
					UUID, Reason string
					Due          time.Time
				}
				require.NoError(t, json.Unmarshal([]byte(text), &line))
				assert.Equal(t, "bank is down, attempt 1", line.Reason)
				assert.WithinDuration(t, due[line.UUID], line.Due, time.Minute)
				listed = append(listed, line.UUID)
			}
			assert.ElementsMatch(t, []string{"a", "b", "c"}, listed)
			assert.Empty(t, current.seen("call"), "looking wakes nothing")

			assert.JSONEq(t, `{"matched":3,"done":3}`, d.millpond(today, "waiting", "wake", "orders", "--yes", "--json"))
			current.await("handled", 3) // so they kept their counts
			assert.ElementsMatch(t, contents(old.seen("call")), contents(current.seen("call")))
			d.awaitDepth("millpond.delay.1h", 1) // the reminder
		})
	}
}

func TestASuspectKeepsItsCrashes(t *testing.T) {
	// The first release crashes twice to make a suspect, and then once with it alone.
	leaveSuspect := func(d *deployment) (content string) {
		d.start(first).stop()
		d.send(order("a"))
		for range 3 {
			old := d.launch(first, "-crash")
			content = old.await("call", 1)[0].Content
			old.awaitExit()
		}
		d.awaitDepth("orders.suspects", 1)
		return content
	}
	t.Run("and is handled once the crash is fixed", func(t *testing.T) {
		d := newDeployment(t)
		content := leaveSuspect(d)
		current := d.start(today)
		current.await("handled", 1)
		assert.Equal(t, []string{content}, contents(current.seen("call")))
	})
	t.Run("and is parked after two more", func(t *testing.T) {
		d := newDeployment(t)
		leaveSuspect(d)
		for range 2 {
			current := d.launch(today, "-crash")
			current.await("call", 1)
			current.awaitExit()
		}
		d.start(today, "-crash").await("parked", 1)
		parked := d.parked()
		require.Len(t, parked, 1)
		assert.Equal(t, order("a").Body, parked[0].Body)
	})
}

func TestDeadLettersAndTheirExportFileOpenWhole(t *testing.T) {
	for store, where := range map[string][]string{"dlq": nil, "table": {"--table=millpond_dead_letters"}} {
		t.Run(store, func(t *testing.T) {
			d := newDeployment(t)
			dlq := func(r release, verb string, args ...string) string {
				return d.millpond(r, slices.Concat([]string{"dlq", verb, "orders"}, args, where)...)
			}
			old := d.start(first, "-store="+store, "-backoff=10ms", "-failures=9")
			d.send(order("a"), order("b"))
			old.await("parked", 2)
			old.stop()
			received := slices.Compact(slices.Sorted(slices.Values(contents(old.seen("call")))))
			exported := dlq(first, "export")
			lines := slices.Sorted(strings.Lines(exported))
			require.Len(t, lines, 2)
			file := filepath.Join(t.TempDir(), "orders.jsonl")
			require.NoError(t, os.WriteFile(file, []byte(exported), 0o600))

			current := d.start(today, "-store="+store)
			readAndReplay := func(round int) {
				assert.Equal(t, lines, slices.Sorted(strings.Lines(dlq(today, "export"))))
				dlq(today, "replay", "--all", "--yes")
				current.await("handled", 2*round)
				assert.ElementsMatch(t, slices.Repeat(received, round), contents(current.seen("call")))
				assert.Empty(t, dlq(today, "export"))
			}
			readAndReplay(1)
			dlq(today, "import", file)
			readAndReplay(2)
		})
	}
}
