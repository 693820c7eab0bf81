package setting

import (
	"bytes"
	"encoding"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/millpond-go/millpond/internal/span"
)

const maxFileSize = 1 << 20

// Load reads a YAML or JSON file into what into points to, over what is there. Unlike
// yaml.Unmarshal it refuses unknown fields, takes a field's name in any letter case and with
// or without _ and -, and gives each error its line and path.
func Load(data []byte, into any) error {
	if len(data) > maxFileSize {
		return fmt.Errorf("the file has %d bytes; the limit is %d", len(data), maxFileSize)
	}
	if len(bytes.TrimSpace(data)) == 0 {
		return errors.New("the file is empty; to set nothing, write {}")
	}
	var content *yaml.Node
	for documents := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		switch err := documents.Decode(&document); {
		case errors.Is(err, io.EOF) && content == nil:
			return nil
		case errors.Is(err, io.EOF):
			if err := content.Decode(new(any)); err != nil { // finds repeated keys, and aliases with no end
				if cause, ok := errors.AsType[*yaml.LoadError](err); ok {
					return fmt.Errorf("line %d: %s", cause.Mark.Line, cause.Message)
				}
				return err
			}
			return place{node: content, line: content.Line}.decode(into)
		case err != nil:
			return fmt.Errorf("this is neither JSON nor YAML, which is indented with plain spaces: %w", err)
		case isNull(document.Content[0]):
		case content != nil:
			return fmt.Errorf("line %d: a second document starts here; put everything in one", document.Line)
		default:
			content = document.Content[0]
		}
	}
}

// place is a value in the file.
type place struct {
	node *yaml.Node
	name string // as it was written
	path string
	line int
}

// placedError has its line and path, so no outer value adds its own.
type placedError struct{ error }

func (p place) explain(err error) error {
	if _, placed := errors.AsType[placedError](err); placed || err == nil {
		return err
	}
	if p.path != "" {
		err = fmt.Errorf("%s: %w", p.path, err)
	}
	return placedError{fmt.Errorf("line %d: %w", p.line, err)}
}

func (p place) decode(into any) (err error) {
	defer func() { err = p.explain(err) }()
	if p.node = resolved(p.node); isNull(p.node) {
		return nil
	}
	switch into := into.(type) {
	case interface{ UnmarshalYAML(func(any) error) error }:
		return into.UnmarshalYAML(p.decode)
	case encoding.TextUnmarshaler:
		if p.node.Kind != yaml.ScalarNode {
			return errors.New("this takes one value, and not a list or fields")
		}
		err := into.UnmarshalText([]byte(p.node.Value))
		if duration, ok := into.(*span.Text); ok && (IsOff(p.node.Value) || err == nil && *duration == 0) {
			return errors.New("this cannot be zero or off; leave it out to inherit it")
		}
		return err
	}
	switch value := reflect.ValueOf(into).Elem(); value.Kind() {
	case reflect.Struct:
		return p.decodeStruct(value)
	case reflect.Map:
		return p.decodeMap(value)
	case reflect.Bool:
		text := strings.ToLower(strings.TrimSpace(p.node.Value))
		if !IsOff(text) && !slices.Contains([]string{"true", "yes", "on", "1"}, text) {
			return fmt.Errorf("%.40q is neither true nor false", p.node.Value)
		}
		value.SetBool(!IsOff(text))
		return nil
	}
	return p.node.Decode(into)
}

func (p place) decodeStruct(value reflect.Value) error {
	var names []string
	fields := map[string]any{}
	for field, target := range value.Fields() {
		if field.IsExported() && field.Tag.Get("yaml") != "-" {
			names = append(names, fieldName(field.Name))
			fields[fieldName(field.Name)] = target.Addr().Interface()
		}
	}
	known := strings.Join(names, ", ")
	if p.node.Kind != yaml.MappingNode {
		return errors.New("this takes fields: " + known)
	}
	entries, err := p.entries(fieldName)
	for _, entry := range entries {
		if target := fields[fieldName(entry.name)]; target != nil {
			err = errors.Join(err, entry.decode(target))
		} else {
			at := place{path: p.path, line: entry.line}
			err = errors.Join(err, at.explain(fmt.Errorf("unknown field %.80q; the fields are %s", entry.name, known)))
		}
	}
	return err
}

// decodeMap makes a new map, so the old one is whole after an error.
func (p place) decodeMap(value reflect.Value) error {
	if p.node.Kind != yaml.MappingNode {
		return errors.New("this takes names, each with its own fields")
	}
	merged := reflect.MakeMap(value.Type())
	for key, old := range value.Seq2() {
		merged.SetMapIndex(key, old)
	}
	entries, err := p.entries(func(name string) string { return name })
	for _, entry := range entries {
		key, element := reflect.ValueOf(entry.name), reflect.New(value.Type().Elem())
		if old := merged.MapIndex(key); old.IsValid() {
			element.Elem().Set(old)
		}
		err = errors.Join(err, entry.decode(element.Interface()))
		merged.SetMapIndex(key, element.Elem())
	}
	value.Set(merged)
	return err
}

// entries returns a mapping's own entries, and then those that it merges with << and does not override.
func (p place) entries(identity func(name string) string) (entries []place, err error) {
	lines := map[string]int{}
	var add func(mapping *yaml.Node)
	add = func(mapping *yaml.Node) {
		var merged []*yaml.Node
		for pair := range slices.Chunk(mapping.Content, 2) {
			key, value := resolved(pair[0]), resolved(pair[1])
			entry := place{value, key.Value, strings.TrimPrefix(p.path+"."+printable(key.Value), "."), key.Line}
			switch first, repeated := lines[identity(key.Value)]; {
			case key.ShortTag() == "!!merge" && value.Kind == yaml.SequenceNode:
				merged = value.Content
			case key.ShortTag() == "!!merge":
				merged = []*yaml.Node{value}
			case !repeated:
				lines[identity(key.Value)] = key.Line
				entries = append(entries, entry)
			case mapping == p.node:
				err = errors.Join(err, entry.explain(fmt.Errorf("this is also set on line %d", first)))
			}
		}
		for _, other := range merged {
			add(resolved(other))
		}
	}
	add(p.node)
	return entries, err
}

var separators = strings.NewReplacer("_", "", "-", "", " ", "")

func fieldName(name string) string { return strings.ToLower(separators.Replace(name)) }

func printable(name string) string { return strings.Trim(fmt.Sprintf("%.80q", name), `"`) }

func resolved(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }
