// Package console is a web console for dead letters: the flow of each queue with live
// counts, failures grouped by cause, single messages, and operations on them with progress.
//
// A [Console] is an http.Handler to mount at any path of a service, behind that service's
// own authentication. [Serve] runs one by itself.
package console
