package archive

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"

	amqp091 "github.com/rabbitmq/amqp091-go"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxLine has room for the largest body that any broker takes by default, as base64.
const maxLine = 256 << 20

// Read passes each message of an export file to use, with its line number.
func Read(file io.Reader, use func(number int, d amqp091.Delivery) error) error {
	lines := bufio.NewScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, maxLine)
	number := 1
	for ; lines.Scan(); number++ {
		// Files that were joined have a byte-order mark at each seam.
		text := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\uFEFF")))
		if len(text) == 0 {
			continue
		}
		d, err := parse(text)
		if err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
		if err := use(number, d); err != nil {
			return err
		}
	}
	if err := lines.Err(); err != nil {
		return fmt.Errorf("line %d: %w", number, err)
	}
	return nil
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
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields() // a misspelt field would be lost
	err = decoder.Decode(&line)
	_, malformed := errors.AsType[*json.SyntaxError](err)
	switch {
	case line.Version > version:
		return d, fmt.Errorf("version %d is newer than this program, which reads version %d", line.Version, version)
	case malformed || errors.Is(err, io.ErrUnexpectedEOF) || (err != nil && text[0] != '{'):
		return d, fmt.Errorf("not one whole JSON object (%w); write one message a line, as `jq -c` does", err)
	case err != nil:
		return d, err
	case int(decoder.InputOffset()) < len(text):
		return d, errors.New("more follows the message; write one message a line")
	case line.Version != version:
		return d, errors.New(`no "version": 1, so this is not a line from an export`)
	case line.Body == nil:
		return d, errors.New(`no "body"; write "" for an empty one`)
	}
	return line.Delivery([]byte(*line.Body))
}
