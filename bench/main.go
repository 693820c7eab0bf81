// Command bench times Millpond beside its alternatives on real servers; see docs/performance.md.
package main

import (
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
)

var (
	rounds  = flag.Int("rounds", 3, "runs of each contender; medians are reported")
	scale   = flag.Float64("scale", 1, "multiplies the number of messages; 0.01 is a quick check that every job runs")
	only    = flag.String("only", "^main/", "run the jobs whose names match; \"wide/\" is every interface and size")
	profile = flag.String("profile", "", "run only Millpond, and write its CPU profile to this file (a relative path starts at bench/) and its allocations to FILE.allocs")
)

func main() {
	if target := os.Getenv(proxyTargetVar); target != "" {
		serveProxy(target)
		return
	}
	flag.Parse()
	slog.SetDefault(slog.New(slog.DiscardHandler))
	if queue := os.Getenv(ownerQueueVar); queue != "" {
		serveAsOwner(queue)
		return
	}
	log.SetOutput(os.Stderr)
	if direct.amqp == "" || direct.redis == "" || direct.postgres == "" {
		log.Fatal("set AMQP_URL, REDIS_URL and POSTGRES_URL, or run `make bench`")
	}
	selected, err := regexp.Compile(*only)
	if err != nil {
		log.Fatalf("-only: %v", err)
	}
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
		defer func() { check(pprof.Lookup("allocs").WriteTo(must(os.Create(*profile+".allocs")), 0)) }()
	}
	fmt.Printf("RabbitMQ %s, %s, %d cores, medians of %d interleaved rounds\n", admin().Properties["version"], runtime.Version(), runtime.NumCPU(), *rounds)
	for _, job := range slices.Concat(mainJobs(), latencyJobs(), orderJobs(), batchJobs(), wideJobs()) {
		if selected.MatchString(job.name) {
			fmt.Printf("\n%s\n", job.name)
			job.run()
		}
	}
}

type job struct {
	name string
	run  func()
}

func scaled(n int) int { return max(1, int(float64(n)**scale)) }

// A benchmark that hits an error has nothing to report.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
