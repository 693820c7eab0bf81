package link

import (
	"bufio"
	"net"
	"sync"
)

const (
	readBuffer   = 64 << 10
	maxIdleBytes = 4 << 20
)

// socket sends whatever has queued up in one write; the client library would make one for
// each publish and each ack. Write never blocks, even under a memory alarm, so callers must
// bound what they have in flight.
type socket struct {
	net.Conn
	reader  *bufio.Reader
	onClose func() bool

	mu            sync.Mutex
	queued, spare []byte
	flushing      bool
	err           error
}

func (s *socket) Read(p []byte) (int, error) { return s.reader.Read(p) }

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return 0, s.err
	}
	s.queued = append(s.queued, p...)
	if !s.flushing {
		s.flushing = true
		go s.flush()
	}
	return len(p), nil
}

func (s *socket) flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.queued) > 0 && s.err == nil {
		batch := s.queued
		s.queued, s.spare = s.spare[:0], nil
		s.mu.Unlock()
		_, err := s.Conn.Write(batch)
		if err != nil {
			_ = s.Conn.Close() // so that the reader ends the connection
		}
		s.mu.Lock()
		if s.err = err; cap(batch) <= maxIdleBytes {
			s.spare = batch
		}
	}
	s.flushing = false
}

func (s *socket) Close() error {
	s.onClose()
	return s.Conn.Close()
}
