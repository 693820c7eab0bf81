package link

import (
	"bufio"
	"bytes"
	"net"
	"sync"
)

const chunkSize = 64 << 10

// Fixed chunks, since one buffer would be copied again and again as large bodies grew it.
var chunks = sync.Pool{New: func() any { return bytes.NewBuffer(make([]byte, 0, chunkSize)) }}

// socket sends whatever has queued up in one write; the client library would make one for
// each publish and each ack. Write never blocks, even under a memory alarm, so callers must
// bound what they have in flight.
type socket struct {
	net.Conn
	reader  *bufio.Reader
	onClose func() bool

	mu       sync.Mutex
	queued   []*bytes.Buffer
	flushing bool
	err      error
}

func (s *socket) Read(p []byte) (int, error) { return s.reader.Read(p) }

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return 0, s.err
	}
	for rest := p; len(rest) > 0; {
		if len(s.queued) == 0 || s.queued[len(s.queued)-1].Available() == 0 {
			s.queued = append(s.queued, chunks.Get().(*bytes.Buffer))
		}
		last := s.queued[len(s.queued)-1]
		n, _ := last.Write(rest[:min(len(rest), last.Available())])
		rest = rest[n:]
	}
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
		s.queued = nil
		s.mu.Unlock()
		err := s.send(batch)
		s.mu.Lock()
		s.err = err
	}
	s.flushing = false
}

func (s *socket) send(batch []*bytes.Buffer) error {
	buffers := make(net.Buffers, len(batch))
	for i, chunk := range batch {
		buffers[i] = chunk.Bytes()
	}
	_, err := buffers.WriteTo(s.Conn)
	if err != nil {
		_ = s.Conn.Close() // so that the reader ends the connection
	}
	for _, chunk := range batch {
		chunk.Reset()
		chunks.Put(chunk)
	}
	return err
}

func (s *socket) Close() error {
	s.onClose()
	return s.Conn.Close()
}
