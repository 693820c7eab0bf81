package health

import (
	"fmt"
	"net/http"
)

// Readiness answers 200, or 503 with the error of [Report.Ready]. Give it a pond's Health method.
func Readiness(report func() Report) http.Handler { return probe(report, Report.Ready) }

// Liveness answers 200, or 503 with the error of [Report.Live]. Give it a pond's Health method.
func Liveness(report func() Report) http.Handler { return probe(report, Report.Live) }

func probe(report func() Report, check func(Report) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		if err := check(report()); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
}
