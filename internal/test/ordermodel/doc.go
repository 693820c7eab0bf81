// Package ordermodel tests order by key against a model, in virtual time. Each seed picks a set-up,
// a workload and faults for three instances of the real scheduler, on a broker and stores in memory.
//
// MILLPOND_MODEL_SEEDS sets how many seeds are run, and -run 'Model/^17$' picks one of them.
// A seed does not fix how goroutines interleave, so a failure may take a -count to show again.
package ordermodel
