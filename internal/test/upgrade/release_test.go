package upgrade

import (
	"archive/zip"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

const module = "github.com/millpond-go/millpond"

// release builds one release's service and command, once, and returns their directory.
type release func() (string, error)

var (
	tempDir     string
	firstSource fs.FS

	first release = sync.OnceValues(func() (string, error) {
		source := filepath.Join(tempDir, "source")
		err := errors.Join(os.CopyFS(source, firstSource), os.CopyFS(filepath.Join(source, "service"), os.DirFS("service")))
		if err != nil {
			return "", err
		}
		work, err := newWorkspace("first", source)
		if err != nil {
			return "", err
		}
		return work.build("first", module+"/service")
	})
	today release = sync.OnceValues(func() (string, error) { return workspace{}.build("today", "./service") })
)

func TestMain(m *testing.M) {
	archive, err := zip.OpenReader("testdata/0ba4f9f.zip")
	if err != nil {
		log.Fatal(err)
	}
	defer archive.Close()
	firstSource = archive
	if tempDir, err = os.MkdirTemp("", "millpond-upgrade-"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(tempDir)
	m.Run()
}

// workspace is where the go command runs. Its zero value is this package's directory.
type workspace struct {
	dir   string
	flags []string
}

// newWorkspace returns a workspace of the module in source and any others. The build cache goes
// by paths, so an overlay shows source at the same path on every run. Nothing is written there.
func newWorkspace(name, source string, others ...string) (workspace, error) {
	shownAt, files := filepath.Join(os.TempDir(), "millpond-overlay", name), map[string]string{}
	err := filepath.WalkDir(source, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[shownAt+strings.TrimPrefix(path, source)] = path
		}
		return err
	})
	overlay, _ := json.Marshal(map[string]any{"Replace": files})
	w := workspace{dir: source, flags: []string{"-overlay=overlay.json"}}
	if err := errors.Join(err, os.WriteFile(filepath.Join(w.dir, "overlay.json"), overlay, 0o644)); err != nil {
		return w, err
	}
	_, err = w.run("work init", append(others, shownAt)...)
	return w, err
}

func (w workspace) build(name, service string) (string, error) {
	bin := filepath.Join(tempDir, name)
	_, err := w.run("build", "-buildvcs=false", "-ldflags=-s", "-o", bin+"/", service, module+"/cmd/millpond")
	return bin, err
}

func (w workspace) run(verb string, args ...string) (string, error) {
	cmd := exec.Command("go", slices.Concat(strings.Fields(verb), w.flags, args)...)
	var stderr strings.Builder
	cmd.Dir, cmd.Stderr = w.dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s: %w\n%s", verb, err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}
