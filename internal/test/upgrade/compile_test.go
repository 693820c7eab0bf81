package upgrade

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Every snippet of Millpond in the first release's manual is an excerpt of one of these files.
// They are compiled as a user's module, which cannot import our internal packages.
func TestTheFirstReleasesExamplesCompileToday(t *testing.T) {
	t.Parallel()
	examples := fstest.MapFS{}
	require.NoError(t, fs.WalkDir(firstSource, ".", func(path string, _ fs.DirEntry, err error) error {
		name := path
		switch {
		case path == "examples/outbox/go.mod" || path == "examples/outbox/go.sum": // they add watermill-sql
			name = filepath.Base(path)
		case strings.HasSuffix(path, "example_test.go"):
			name = strings.TrimSuffix(path, "_test.go") + ".go"
		case !strings.HasPrefix(path, "examples/") || !strings.HasSuffix(path, ".go"):
			return err
		}
		text, err := fs.ReadFile(firstSource, path)
		examples[name] = &fstest.MapFile{Data: bytes.ReplaceAll(text, []byte(module+"/examples/"), []byte("user/examples/"))}
		return err
	}))
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, examples))
	run := func(w workspace, verb string, args ...string) string {
		out, err := w.run(verb, args...)
		require.NoError(t, err)
		return out
	}
	run(workspace{dir: dir}, "mod edit", "-module=user", "-droprequire="+module, "-dropreplace="+module)
	work, err := newWorkspace("examples", dir, run(workspace{}, "list", "-m", "-f={{.Dir}}", module))
	require.NoError(t, err)

	compiled := run(work, "list", "-buildvcs=false", "-export", "user/...") // compiles, and links nothing
	assert.Subset(t, strings.Fields(compiled), []string{"user", "user/middleware/retry", "user/examples/demo", "user/examples/outbox"})
}
