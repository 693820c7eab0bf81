package archive

import (
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	amqp091 "github.com/rabbitmq/amqp091-go"
)

// keyPrefix marks a header name that JSON cannot hold as it is.
const keyPrefix = "base64:"

func tagged(kind string, value any) any { return map[string]any{kind: value} }

func encodeTable(table amqp091.Table) (map[string]any, error) {
	form := make(map[string]any, len(table))
	for key, value := range table {
		if !isPlain(key) || strings.HasPrefix(key, keyPrefix) {
			key = keyPrefix + base64.StdEncoding.EncodeToString([]byte(key))
		}
		var err error
		if form[key], err = encodeValue(value); err != nil {
			return nil, err
		}
	}
	return form, nil
}

// encodeValue writes numbers as strings, since many JSON tools would round them.
func encodeValue(value any) (any, error) {
	switch v := value.(type) {
	case nil, bool:
		return v, nil
	case string:
		return encodeText(v), nil
	case []byte:
		return tagged("bytes", base64.StdEncoding.EncodeToString(v)), nil
	case int:
		return tagged("int32", strconv.Itoa(v)), nil
	case int8, uint8, int16, uint16, int32, uint32, int64, float32, float64:
		return tagged(fmt.Sprintf("%T", v), fmt.Sprint(v)), nil
	case time.Time:
		return tagged("timestamp", strconv.FormatInt(v.Unix(), 10)), nil
	case amqp091.Decimal:
		return tagged("decimal", fmt.Sprintf("%de-%d", v.Value, v.Scale)), nil
	case amqp091.Table:
		form, err := encodeTable(v)
		return tagged("table", form), err
	case []any:
		return mapSlice(v, encodeValue)
	}
	return nil, fmt.Errorf("AMQP has no type for a %T", value)
}

func mapSlice(in []any, convert func(any) (any, error)) (out []any, err error) {
	out = make([]any, len(in))
	for i := 0; i < len(in) && err == nil; i++ {
		out[i], err = convert(in[i])
	}
	return out, err
}

func decodeTable(form map[string]any) (amqp091.Table, error) {
	table := make(amqp091.Table, len(form))
	for key, element := range form {
		value, err := decodeValue(element)
		name := []byte(key)
		if encoded, ok := strings.CutPrefix(key, keyPrefix); ok && err == nil {
			name, err = base64.StdEncoding.DecodeString(encoded)
		}
		if err != nil {
			return nil, fmt.Errorf("%.40q: %w", key, err)
		}
		table[string(name)] = value
	}
	return table, nil
}

func decodeValue(form any) (any, error) {
	switch f := form.(type) {
	case nil, bool, string:
		return f, nil
	case []any:
		return mapSlice(f, decodeValue)
	case map[string]any:
		for kind, content := range f {
			if table, ok := content.(map[string]any); ok && len(f) == 1 && kind == "table" {
				return decodeTable(table)
			}
			if text, ok := content.(string); ok && len(f) == 1 {
				return decodeScalar(kind, text)
			}
		}
	}
	return nil, errors.New(`a number or table needs its type, as in {"int64": "5"} or {"table": {…}}`)
}

func decodeScalar(kind, text string) (any, error) {
	switch kind {
	case "base64":
		data, err := base64.StdEncoding.DecodeString(text)
		return string(data), err
	case "bytes":
		return base64.StdEncoding.DecodeString(text)
	case "int8":
		return integer[int8](text)
	case "uint8":
		return integer[uint8](text)
	case "int16":
		return integer[int16](text)
	case "uint16":
		return integer[uint16](text)
	case "int32":
		return integer[int32](text)
	case "uint32":
		return integer[uint32](text)
	case "int64":
		return integer[int64](text)
	case "float32":
		f, err := strconv.ParseFloat(text, 32)
		return float32(f), err
	case "float64":
		return strconv.ParseFloat(text, 64)
	case "timestamp":
		seconds, err := integer[int64](text)
		return time.Unix(seconds, 0), err
	case "decimal":
		digits, places, _ := strings.Cut(text, "e-")
		value, valueErr := integer[int32](digits)
		scale, scaleErr := integer[uint8](places)
		if valueErr != nil || scaleErr != nil {
			return nil, fmt.Errorf("%.40q is not a decimal such as 1999e-2", text)
		}
		return amqp091.Decimal{Value: value, Scale: scale}, nil
	}
	return nil, fmt.Errorf("%.40q is not a type", kind)
}

func integer[T int8 | uint8 | int16 | uint16 | int32 | uint32 | int64](text string) (T, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || int64(T(n)) != n {
		return 0, fmt.Errorf("%.40q does not fit type %T", text, T(0))
	}
	return T(n), nil
}
