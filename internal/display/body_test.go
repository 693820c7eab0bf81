package display

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter"
)

func TestACompressedBodyIsShownAsItsTextWithinABound(t *testing.T) {
	for _, c := range []struct {
		compression, encoding string
		writer                func(io.Writer) io.WriteCloser
	}{
		{"gzip", "", func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) }},
		{"deflate", "", func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) }},
		{"deflate", "deflate, UTF-8", func(w io.Writer) io.WriteCloser { raw, _ := flate.NewWriter(w, 1); return raw }},
	} {
		show := func(text string, lost int) Body {
			var packed bytes.Buffer
			w := c.writer(&packed)
			_, err := io.WriteString(w, text)
			require.NoError(t, err)
			require.NoError(t, w.Close())
			var m deadletter.Message
			m.Body, m.ContentEncoding = packed.Bytes()[:packed.Len()-lost], c.encoding
			return BodyOf(m)
		}
		assert.Equal(t, Body{"JSON", "{\n  \"a\": 1\n}", false, c.compression}, show(`{"a":1}`, 0))
		assert.Equal(t, Body{"text", strings.Repeat("订", MaxText/3), true, c.compression}, show(strings.Repeat("订", 1<<20), 0))
		assert.Equal(t, "binary", show("\x00\xff", 0).Format)
		assert.Empty(t, show("damaged", 6).Compression)
	}
	assert.Equal(t, Body{Format: "text", Text: "x^2 starts as zlib does"}, FormatBody([]byte("x^2 starts as zlib does")))
}
