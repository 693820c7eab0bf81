package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/internal/test/testenv"
)

func TestAnEditIsSentInPlaceOfTheOriginalWhichIsSaved(t *testing.T) {
	inBothPlaces(t, func(t *testing.T, sh shell, url, queue string) {
		dir := t.TempDir()
		const body = "\uFEFF{\"amount\": 5}\r\n\x00"
		file := filepath.Join(dir, "fixed.json")
		require.NoError(t, os.WriteFile(file, []byte(body), 0o600))
		sh.stdin = `{"version":1,"properties":{"message_id":"m"},"body":"{\"amount\":-5}","headers":{"Version":{"int16":"1"},"junk":"x","kept":true}}
{"version":1,"properties":{"message_id":"packed"},` + binaryBody(gzipped(t, `{"a":1}`)) + `}
{"version":1,"properties":{"message_id":"twin"},"body":"1"}
{"version":1,"properties":{"message_id":"twin"},"body":"2"}`
		sh.expect(0, "dlq", "import", queue)
		original := sh.expect(0, "dlq", "show", queue, "m")
		assert.Contains(t, sh.expect(0, "dlq", "show", queue, "packed"), "of gzip, shown expanded)\n  {\n    \"a\": 1")

		sh.stdin = ""
		replay := func(code int, args ...string) string {
			return sh.expect(code, append([]string{"dlq", "replay", queue, "--backup-dir", dir, "--body", file}, args...)...)
		}
		replay(exitUsage, "--all", "--yes")
		replay(exitUsage, "m", "--header", "junk=y", "--yes")
		replay(exitUsage, "m", "--set-header", "version=two", "--yes")
		replay(exitUsage, "m") // no one to ask
		replay(exitNotFound, "other", "--yes")
		for args, want := range map[string]string{
			"twin": "several messages", "packed": "compress that too", "m --body -": "is empty", "m --remove-header absent": "no header",
			"m --set-header millpond-retries=1": "reserved", "m --backup-dir " + file: "could not be saved",
		} {
			assert.Contains(t, replay(exitFailed, append(strings.Fields(args), "--yes")...), want)
		}
		assert.Contains(t, replay(0, "m", "--dry-run"), "the new body is not")
		assert.Zero(t, testenv.Depth(t, url, queue))

		assert.Contains(t, replay(0, "m", "--set-header", "version=2", "--set-header", "new: a=b", "--remove-header", "junk", "--yes"), "1 message edited")
		d := testenv.Take(t, url, queue)
		assert.Equal(t, []any{body, "m", int16(2), "a=b", true, nil}, []any{string(d.Body), d.MessageId, d.Headers["Version"], d.Headers["new"], d.Headers["kept"], d.Headers["junk"]})
		sh.expect(exitNotFound, "dlq", "show", queue, "m")

		saved, err := filepath.Glob(filepath.Join(dir, "*.jsonl"))
		require.NoError(t, err)
		require.Len(t, saved, 1)
		sh.expect(0, "dlq", "import", queue, saved[0])
		assert.Equal(t, original, sh.expect(0, "dlq", "show", queue, "m"))
	})
}
