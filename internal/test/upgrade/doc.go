// Package upgrade tests today's code against the first release, commit 0ba4f9f.
//
// The tests build that release from an archive in testdata, since a shallow clone and a module
// zip have no history. It holds the release's code, examples and Example tests, as git wrote them.
package upgrade

//go:generate sh -c "git -C ../../.. archive -9 -o internal/test/upgrade/testdata/0ba4f9f.zip 0ba4f9f $DOLLAR(git -C ../../.. ls-tree -r --name-only 0ba4f9f | grep -Ev '^(bench|docs|scripts|internal/(chaos|rig|testenv))/|browsertest|scene' | awk '!/_test.go/ || /example_test.go/')"
