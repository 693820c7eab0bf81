package messagekey

import (
	"fmt"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
)

// The kinds that take an argument. They go into dedup's digests, so they are a stored format.
const (
	KindHeader = "header"
	KindFunc   = "func"
)

// Spec is how a [Key] or a dedup.Key was given. Its zero value is unset.
type Spec struct {
	Kind   string
	Header string
	Func   func(*message.Message) string
}

// ParseSpec reads header:NAME, one of kinds, or blank text. Spaces around
// the parts don't matter, nor does the letter case of the first.
func ParseSpec(text string, kinds ...string) (spec Spec, ok bool) {
	kind, header, hasHeader := strings.Cut(text, ":")
	spec = Spec{Kind: strings.ToLower(strings.TrimSpace(kind)), Header: strings.TrimSpace(header)}
	if hasHeader {
		return spec, spec.Kind == KindHeader && spec.Header != ""
	}
	return spec, spec.Kind == "" || slices.Contains(kinds, spec.Kind)
}

// Check refuses a kind that lacks its argument. The error names s as field.
func (s Spec) Check(field string) error {
	switch {
	case s.Kind == KindHeader && strings.TrimSpace(s.Header) == "":
		return fmt.Errorf("%s is ByHeader(%q); name a header", field, s.Header)
	case s.Kind == KindFunc && s.Func == nil:
		return fmt.Errorf("%s is ByFunc(nil); give it a function", field)
	}
	return nil
}

// String returns the text form.
func (s Spec) String() string {
	if s.Kind == KindHeader {
		return s.Kind + ":" + s.Header
	}
	return s.Kind
}

// Text returns what [ParseSpec] reads back. The error names s as noun.
func (s Spec) Text(noun string) ([]byte, error) {
	if s.Kind == KindFunc {
		return nil, fmt.Errorf("%s ByFunc has no text form", noun)
	}
	return []byte(s.String()), nil
}
