package link

import (
	"bytes"
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWritesNeverBlockAndArriveInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // where a blocked Write is a deadlock
		ours, brokers := net.Pipe()
		s := &socket{Conn: ours}
		var want []byte
		for i, size := range []int{1, chunkSize - 1, chunkSize, 0, 3*chunkSize + 1, 7} {
			p := bytes.Repeat([]byte{byte(i + 1)}, size)
			want = append(want, p...)
			n, err := s.Write(p)
			require.NoError(t, err)
			require.Equal(t, size, n)
			clear(p) // the library reuses its buffer
		}
		got := make([]byte, len(want))
		_, err := io.ReadFull(brokers, got)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(want, got))
	})
}

func TestAFailedWriteClosesTheConnectionAndFailsTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, _ := net.Pipe()
		require.NoError(t, ours.SetWriteDeadline(time.Now()))
		s := &socket{Conn: ours}
		_, err := s.Write([]byte("lost"))
		require.NoError(t, err)

		_, err = ours.Read(make([]byte, 1))
		assert.ErrorIs(t, err, io.ErrClosedPipe)
		synctest.Wait()
		_, err = s.Write([]byte("next"))
		assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	})
}
