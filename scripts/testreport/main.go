// Testreport turns `go test -json` back into go test's usual output, and fails if a test was skipped.
// Plain go test hides skips, and a skipped server test would pass for a green one.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
)

// event is the part of cmd/test2json's record that the report needs.
type event struct {
	Action, Package, Test, Output string
}

func main() {
	if err := report(os.Stdin, os.Stdout); err != nil {
		fmt.Println("FAIL:", err)
		os.Exit(1)
	}
}

func report(in io.Reader, out io.Writer) error {
	var failed, skipped int
	// Output is held by package until it ends. What passing tests printed is dropped.
	held := map[string][]event{}
	for decoder := json.NewDecoder(in); ; {
		var e event
		if err := decoder.Decode(&e); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return fmt.Errorf("read go test's output: %w", err)
		}

		switch e.Action {
		case "build-output":
			fmt.Fprint(out, e.Output)
		case "output":
			if !isProgress(e.Output) {
				held[e.Package] = append(held[e.Package], e)
			}
		case "pass", "fail", "skip":
			switch {
			case e.Test == "":
				printByTest(out, held[e.Package])
				delete(held, e.Package)
				if e.Action == "fail" {
					failed++
				}
			case e.Action == "pass":
				held[e.Package] = slices.DeleteFunc(held[e.Package], func(h event) bool { return h.Test == e.Test })
			case e.Action == "skip":
				skipped++
			}
		}
	}
	if failed+skipped > 0 {
		return fmt.Errorf("packages failed: %d; tests skipped, which counts as failing: %d", failed, skipped)
	}
	return nil
}

func isProgress(line string) bool {
	return line == "PASS\n" || strings.HasPrefix(line, "=== ")
}

// printByTest untangles parallel tests, and ends with the package's own lines.
func printByTest(out io.Writer, events []event) {
	var order []string
	lines := map[string][]string{}
	for _, e := range events {
		if e.Test != "" && lines[e.Test] == nil {
			order = append(order, e.Test)
		}
		if strings.HasPrefix(e.Output, "--- ") {
			// The verdict arrives last but reads best as a heading.
			lines[e.Test] = slices.Insert(lines[e.Test], 0, e.Output)
		} else {
			lines[e.Test] = append(lines[e.Test], e.Output)
		}
	}
	for _, test := range append(order, "") {
		fmt.Fprint(out, strings.Join(lines[test], ""))
	}
}
