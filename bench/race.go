package main

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"syscall"
	"text/tabwriter"
	"time"
)

// contender does a job once. The first in a race is Millpond.
type contender struct {
	name string
	run  func() result
}

type result struct {
	messages int
	// cpu is the time that this process ran, and servers that of the rest of the machine.
	wall, cpu, servers time.Duration
}

func (r result) rate() float64 { return float64(r.messages) / r.wall.Seconds() }

// timed measures work, and labels it for `go tool pprof -tagfocus timed=yes`.
func timed(messages int, work func()) result {
	runtime.GC()
	began, spent, busy := time.Now(), cpuTime(), busyTime()
	pprof.Do(context.Background(), pprof.Labels("timed", "yes"), func(context.Context) { work() })
	r := result{messages: messages, wall: time.Since(began), cpu: cpuTime() - spent}
	r.servers = max(busyTime()-busy-r.cpu, 0)
	return r
}

// busyTime is the whole machine's, and zero where there is no /proc.
func busyTime() time.Duration {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, waiting, irq, softIRQ time.Duration
	_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &irq, &softIRQ)
	return (user + nice + system + irq + softIRQ) * 10 * time.Millisecond
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// race runs the contenders in turn, round after round. A ratio is taken within a round,
// so that a drift in the machine's speed cancels out.
func race(name string, contenders ...contender) job {
	return job{name, func() {
		if *profile != "" {
			contenders = contenders[:1]
		}
		results := make([][]result, len(contenders))
		for round := range *rounds {
			for turn := range contenders {
				i := (turn + round) % len(contenders)
				results[i] = append(results[i], contenders[i].run())
			}
		}
		table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
		for i, c := range contenders {
			var rates, cpus, servers, ratios []float64
			for round, r := range results[i] {
				rates = append(rates, r.rate())
				cpus = append(cpus, r.cpu.Seconds()*1e6/float64(r.messages))
				servers = append(servers, r.servers.Seconds()*1e6/float64(r.messages))
				ratios = append(ratios, results[0][round].rate()/r.rate())
			}
			fmt.Fprintf(table, "  %s\t%7.0f msg/s\tCPU/msg %5.1f µs client, %5.1f servers\t", c.name, percentile(rates, 50), percentile(cpus, 50), percentile(servers, 50))
			if i > 0 {
				fmt.Fprintf(table, "%s is %.2f× (%.2f to %.2f)", contenders[0].name, percentile(ratios, 50), slices.Min(ratios), slices.Max(ratios))
			}
			fmt.Fprintln(table)
		}
		check(table.Flush())
	}}
}

func percentile[T float64 | time.Duration](values []T, p int) T {
	return slices.Sorted(slices.Values(values))[min(len(values)*p/100, len(values)-1)]
}
