package keepalive

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
)

// The few parts of AMQP 1.0 (OASIS, parts 1, 2 and 5) that it takes to attach a link.

const (
	saslHeader = "AMQP\x03\x01\x00\x00"
	amqpHeader = "AMQP\x00\x01\x00\x00"

	frameHeaderSize = 8
	maxFrameSize    = 64 << 10
)

// descriptor names a composite type.
type descriptor byte

const (
	openFrame      descriptor = 0x10
	beginFrame     descriptor = 0x11
	attachFrame    descriptor = 0x12
	detachFrame    descriptor = 0x16
	endFrame       descriptor = 0x17
	closeFrame     descriptor = 0x18
	source         descriptor = 0x28
	saslMechanisms descriptor = 0x40
	saslInit       descriptor = 0x41
	saslOutcome    descriptor = 0x44
)

// Constructors of the types that have a length.
const (
	binary32 = 0xb0
	string32 = 0xb1
	symbol32 = 0xb3
	list32   = 0xd0
)

var (
	null      = []byte{0x40}
	boolTrue  = []byte{0x41}
	uintZero  = []byte{0x43}
	ubyteZero = []byte{0x50, 0}

	errorCondition = regexp.MustCompile(`amqp:[a-z:-]+`)
)

func sized(constructor byte, value string) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{constructor}, uint32(len(value))), value...)
}

func composite(kind descriptor, fields ...[]byte) []byte {
	count := binary.BigEndian.AppendUint32(nil, uint32(len(fields)))
	return append([]byte{0x00, 0x53, byte(kind)}, sized(list32, string(append(count, slices.Concat(fields...)...)))...)
}

// frame is on channel 0.
func frame(kind descriptor, fields ...[]byte) []byte {
	body := composite(kind, fields...)
	var layer byte
	if kind >= saslMechanisms {
		layer = 1
	}
	return slices.Concat(binary.BigEndian.AppendUint32(nil, uint32(frameHeaderSize+len(body))), []byte{2, layer, 0, 0}, body)
}

func emptyFrame() []byte { return []byte{0, 0, 0, frameHeaderSize, 2, 0, 0, 0} }

func expectHeader(r io.Reader, want string) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(r, got); err != nil {
		return err
	}
	if string(got) != want {
		return fmt.Errorf("the server answered %q, so it or a proxy does not speak this protocol", got)
	}
	return nil
}

// readUntil returns the encoded fields of the next frame of a kind, or why the broker ended
// a link, the session or the connection before it.
func readUntil(r io.Reader, want descriptor) ([]byte, error) {
	for {
		var header [frameHeaderSize]byte
		if _, err := io.ReadFull(r, header[:]); err != nil {
			return nil, err
		}
		size := binary.BigEndian.Uint32(header[:])
		if size < frameHeaderSize || size > maxFrameSize {
			return nil, fmt.Errorf("the server sent a frame of %d bytes", size)
		}
		body := make([]byte, size-frameHeaderSize)
		if _, err := io.ReadFull(r, body); err != nil {
			return nil, err
		}
		if len(body) < 3 {
			continue
		}
		kind, fields := descriptor(body[2]), body[3:]
		if kind == detachFrame || kind == endFrame || kind == closeFrame {
			switch condition := string(errorCondition.Find(fields)); {
			case condition == "amqp:not-found":
				return nil, ErrMissing
			case condition == "amqp:unauthorized-access":
				return nil, ErrForbidden
			case condition != "":
				return nil, fmt.Errorf("the broker answered %s", condition)
			case kind != want:
				return nil, errors.New("the broker hung up")
			}
		}
		if kind == want {
			return fields, nil
		}
	}
}
