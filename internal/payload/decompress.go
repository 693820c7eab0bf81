// Package payload reads the text in a message's body, to show it or to search it.
package payload

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"io"
	"strings"
)

// MaxSearched is the most that a compressed body is expanded to for a search.
const MaxSearched = 16 << 20

// Plain is a body without its compression.
type Plain struct {
	Bytes []byte
	// Compression is "gzip", "deflate", or empty if Bytes is the body itself.
	Compression string
	// Cut says that the body expands to more than Bytes.
	Cut bool
}

// Decompress expands a body to at most limit bytes. It returns any other body, and a damaged
// one, as it is. Producers often set no content encoding, so only raw deflate, which has no
// signature, needs one.
func Decompress(body []byte, contentEncoding string, limit int) Plain {
	var reader io.Reader
	var err error
	compression := "deflate"
	switch {
	case bytes.HasPrefix(body, []byte{0x1f, 0x8b}):
		compression = "gzip"
		reader, err = gzip.NewReader(bytes.NewReader(body))
	case hasZlibHeader(body):
		reader, err = zlib.NewReader(bytes.NewReader(body))
	case strings.Contains(strings.ToLower(contentEncoding), "deflate"):
		reader = flate.NewReader(bytes.NewReader(body))
	default:
		return Plain{Bytes: body}
	}
	var expanded []byte
	if err == nil {
		expanded, err = io.ReadAll(io.LimitReader(reader, int64(limit)+1))
	}
	if err != nil {
		return Plain{Bytes: body}
	}
	return Plain{expanded[:min(len(expanded), limit)], compression, len(expanded) > limit}
}

// hasZlibHeader tests the method and the check bits of RFC 1950.
func hasZlibHeader(body []byte) bool {
	return len(body) >= 2 && body[0]&0x8f == 8 && (int(body[0])<<8|int(body[1]))%31 == 0
}
