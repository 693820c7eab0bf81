package millpond_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	goBlock   = regexp.MustCompile("(?s)```go\n(.*?)```")
	diffLine  = regexp.MustCompile(`(?m)^[-+ ]\t?(\S.*)$`)
	diffBlock = regexp.MustCompile("(?s)```diff\n(.*?)```")
	localLink = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	heading   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInName = regexp.MustCompile(`[^\w -]`)
)

func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

// anchors returns the names that GitHub gives a page's headings.
func anchors(page string) (names []string) {
	for _, match := range heading.FindAllStringSubmatch(page, -1) {
		names = append(names, strings.ReplaceAll(notInName.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return names
}

// Each snippet is an excerpt of a file that is compiled, so none can go stale.
func TestTheManualsSnippetsAreCompiledAndItsLinksLead(t *testing.T) {
	var code strings.Builder
	pages := map[string]string{}
	require.NoError(t, filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if extension := filepath.Ext(path); err == nil && (extension == ".go" || extension == ".md") {
			var text []byte
			if text, err = os.ReadFile(path); extension == ".go" {
				code.WriteString(squeeze(string(text)) + "\n")
			} else {
				pages[path] = string(text)
			}
		}
		return err
	}))
	require.Contains(t, pages, "README.md")

	for path, page := range pages {
		snippets := goBlock.FindAllStringSubmatch(page, -1)
		for _, diff := range diffBlock.FindAllStringSubmatch(page, -1) {
			snippets = append(snippets, diffLine.FindAllStringSubmatch(diff[1], -1)...)
		}
		for _, snippet := range snippets {
			assert.True(t, strings.Contains(code.String(), squeeze(snippet[1])), "%s has code that no Go file has:\n%s", path, snippet[1])
		}
		for _, link := range localLink.FindAllStringSubmatch(goBlock.ReplaceAllString(page, ""), -1) {
			target := path
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			_, err := os.Stat(target)
			assert.NoError(t, err, path)
			if link[2] != "" {
				assert.Contains(t, anchors(pages[target]), link[2], "%s links to a heading that %s lacks", path, target)
			}
		}
	}
}
