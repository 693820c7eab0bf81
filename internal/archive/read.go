package archive

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/millpond-go/millpond/internal/link"
)

// maxLine has room for the largest body that any broker takes by default, as base64.
const maxLine = 256 << 20

var errLongLine = fmt.Errorf("longer than %d MiB; write one message a line", maxLine>>20)

// Read passes each message of an export file to use, with its line number. It returns as soon as
// ctx ends, even from within a long line or a pipe that has gone quiet.
func Read(ctx context.Context, file io.Reader, use func(number int, d amqp091.Delivery) error) error {
	lines := bufio.NewReaderSize(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), 64<<10)
	for number := 1; ; number++ {
		d, err := link.Await(ctx, func() (*amqp091.Delivery, error) { return next(ctx, lines) })
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf("line %d: %w", number, err)
		case d != nil:
			if err := use(number, *d); err != nil {
				return err
			}
		}
	}
}

// next returns the message on the next line, nil for a blank one, and io.EOF after the last.
func next(ctx context.Context, lines *bufio.Reader) (*amqp091.Delivery, error) {
	var parts [][]byte
	size, err := 0, bufio.ErrBufferFull
	for errors.Is(err, bufio.ErrBufferFull) && ctx.Err() == nil {
		var part []byte
		part, err = lines.ReadSlice('\n')
		if size += len(part); size > maxLine {
			return nil, errLongLine
		}
		parts = append(parts, bytes.Clone(part))
	}
	if err != nil && (size == 0 || !errors.Is(err, io.EOF)) {
		return nil, err
	}
	// Files that were joined have a byte-order mark at each seam.
	text := bytes.TrimSpace(bytes.TrimPrefix(bytes.Join(parts, nil), []byte("\uFEFF")))
	if len(text) == 0 {
		return nil, nil
	}
	d, err := parse(text)
	return &d, err
}

func parse(text []byte) (d amqp091.Delivery, err error) {
	if !utf8.Valid(text) {
		return d, errors.New("not UTF-8; save the file as UTF-8")
	}
	var line struct {
		Line
		// Import does not use these, so another tool may have rewritten them in any way.
		Parked  json.RawMessage `json:"parked"`
		Retries json.RawMessage `json:"retries"`
		Output  json.RawMessage `json:"output"`
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields() // a misspelt field would be lost
	err = decoder.Decode(&line)
	_, malformed := errors.AsType[*json.SyntaxError](err)
	switch {
	case line.Version > newestVersion:
		return d, fmt.Errorf("version %d is newer than this program, which reads up to version %d", line.Version, newestVersion)
	case malformed || errors.Is(err, io.ErrUnexpectedEOF) || (err != nil && text[0] != '{'):
		return d, fmt.Errorf("not one whole JSON object (%w); write one message a line, as `jq -c` does", err)
	case err != nil:
		return d, err
	case int(decoder.InputOffset()) < len(text):
		return d, errors.New("more follows the message; write one message a line")
	case line.Version < firstVersion:
		return d, errors.New(`no "version": 1, so this is not a line from an export`)
	case line.Body == nil:
		return d, errors.New(`no "body"; write "" for an empty one`)
	}
	return line.Delivery([]byte(*line.Body))
}
