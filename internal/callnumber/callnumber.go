// Package callnumber numbers the calls to an order store. A save that timed out may still be on
// its way, and the server tells by its number that it must not undo a later one.
package callnumber

import (
	"errors"
	"sync/atomic"
	"time"
)

// ErrOvertaken is the result of a save that came too late, and changed nothing.
var ErrOvertaken = errors.New("a later call by the same owner has overtaken this save")

var (
	start = time.Now().UnixMicro() // in case a restarted process keeps its name
	calls atomic.Int64
)

// Next returns a higher number each time. It is small enough to be exact in Lua.
func Next() int64 { return start + calls.Add(1) }
