package scheduler

// No copy enters a backlog queue, or is parked, more than this far out of its order.
const maxDisorder = 250

// copyOrder keeps copies that are made side by side near their order. Each of its channels is
// closed once a delivery, and all those before it, have ended.
type copyOrder []chan struct{}

// add returns what h's copy must wait for, if anything.
func (o *copyOrder) add(h *held) (earlier <-chan struct{}) {
	for len(*o) > 0 && isClosed((*o)[0]) {
		*o = (*o)[1:]
	}
	done := h.whenEnded()
	if n := len(*o); n > 0 {
		before, own, all := (*o)[n-1], done, make(chan struct{})
		go func() {
			<-before
			<-own
			close(all)
		}()
		done = all
	}
	if *o = append(*o, done); len(*o) > maxDisorder {
		return (*o)[len(*o)-1-maxDisorder]
	}
	return nil
}
