package logcount_test

import (
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/logcount"
)

// log is a counting logger, and the lines that it has written.
type log struct {
	*slog.Logger
	close func()

	mu    sync.Mutex
	lines []string
}

func (l *log) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, text, _ := strings.Cut(strings.TrimSpace(string(line)), " msg=")
	l.lines = append(l.lines, text)
	return len(line), nil
}

func (l *log) take() (lines []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	lines, l.lines = l.lines, nil
	return lines
}

func withLog(t *testing.T, test func(*testing.T, *log)) {
	synctest.Test(t, func(t *testing.T) {
		l := &log{}
		handler := logcount.New(slog.NewTextHandler(l, nil))
		l.Logger, l.close = slog.New(handler), handler.Close
		defer l.close()
		test(t, l)
	})
}

// total is how many lines the written ones stand for.
func total(lines []string) (n int) {
	repeats := regexp.MustCompile(`repeats=(\d+)`)
	for _, line := range lines {
		count := 1
		if match := repeats.FindStringSubmatch(line); match != nil {
			count, _ = strconv.Atoi(match[1])
		}
		n += count
	}
	return n
}

func TestTheFirstLineComesAtOnceAndTheCountWithNoLaterLine(t *testing.T) {
	withLog(t, func(t *testing.T, l *log) {
		for i, id := range []string{"a", "b", "c"} {
			l.Info("retried", "message", id, "retry", i, "error", fmt.Errorf("order %d timed out", i))
		}
		require.Equal(t, []string{`retried message=a retry=0 error="order 0 timed out"`}, l.take())
		time.Sleep(11 * time.Second)
		require.Equal(t, []string{`retried message=c retry=2 error="order 2 timed out" repeats=2`}, l.take())

		time.Sleep(time.Minute)
		require.Empty(t, l.take())
		l.Info("retried", "error", errors.New("order 9 timed out"))
		require.Len(t, l.take(), 1, "after a quiet time it is a first again")
	})
}

func TestAnotherHandlerQueueCauseTextOrLevelIsAnotherKind(t *testing.T) {
	withLog(t, func(t *testing.T, l *log) {
		for range 3 {
			l.With("handler", "h1").Info("retried")
			l.With("handler", "h2").Info("retried")
			l.Info("retried", "queue", "q1")
			l.WithGroup("g").Info("retried", "queue", "q2")
			l.Info("retried", "reason", "declined")
			l.Info("retried", "reason", errors.New("timeout"))
			l.Info("parked")
			l.Warn("parked")
		}
		firsts := l.take()
		require.Len(t, firsts, 8)
		l.close()
		for i, line := range l.take() {
			require.Regexp(t, "^"+firsts[i]+` (g\.)?repeats=2$`, line)
			firsts[i] = ""
		}
		require.Equal(t, make([]string, 8), firsts)
	})
}

func TestAfterCloseEveryLineIsWrittenAndNoneComesLater(t *testing.T) {
	withLog(t, func(t *testing.T, l *log) {
		l.Info("x")
		l.Info("x")
		l.close()
		l.Info("x")
		l.Info("x")
		require.Equal(t, []string{"x", "x repeats=1", "x", "x"}, l.take())
		time.Sleep(time.Minute)
		require.Empty(t, l.take())
	})
}

func TestEndlessKindsStayWithinABoundAndAreAllCounted(t *testing.T) {
	word := func(n int) string {
		return strings.Map(func(r rune) rune { return r - '0' + 'a' }, strconv.Itoa(n))
	}
	for key, most := range map[string]int{"reason": 12, "queue": 1002} {
		withLog(t, func(t *testing.T, l *log) {
			for i := range 5000 {
				l.Info("retried", key, word(i))
			}
			l.close()
			lines := l.take()
			require.Len(t, lines, most)
			require.Equal(t, 5000, total(lines))
			require.Contains(t, lines[most-1], "mixed=true")
		})
	}
}

func TestAnOutageLosesNoCountToTheTimer(t *testing.T) {
	withLog(t, func(t *testing.T, l *log) {
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				for range 2500 {
					l.Warn("put off")
					time.Sleep(10 * time.Millisecond)
				}
			})
		}
		wg.Wait()
		l.close()
		lines := l.take()
		require.Len(t, lines, 4)
		require.Equal(t, 20_000, total(lines))
	})
}

func BenchmarkARepeat(b *testing.B) {
	handler := logcount.New(slog.NewTextHandler(&log{}, nil))
	defer handler.Close()
	logger := slog.New(handler)
	b.ReportAllocs()
	for b.Loop() {
		logger.Info("retried", "handler", "billing", "queue", "orders", "message", "id", "reason", "dial tcp 10.0.0.7:443: connect: connection refused")
	}
}
