package topology

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/millpond-go/millpond/internal/digest"
)

// MaxName is the broker's limit, in bytes, on the name of a queue or exchange and on a routing key.
const MaxName = 255

const (
	maxPattern   = 100
	digestLength = 12
)

// Scheme names the queues. In a pattern, {queue} is the work queue and {delay} a delay such
// as 5m. A name that would pass 255 bytes has its {queue} cut short and a digest added.
type Scheme struct {
	// TierName is the pattern of a retry tier. Empty means "{queue}.retry.{delay}".
	TierName string
	// DLQName is the pattern of a dead-letter queue. Empty means "{queue}.dlq".
	DLQName string
	// SuspectsName is the pattern of the queue where messages that may have crashed a
	// process wait to run alone. Empty means "{queue}.suspects".
	SuspectsName string
	// Prefix starts the names of the ladder and of the catch-all queue, which all
	// services share. Empty means "millpond".
	Prefix string
}

func (s Scheme) withDefaults() Scheme {
	return Scheme{
		TierName:     cmp.Or(s.TierName, "{queue}.retry.{delay}"),
		DLQName:      cmp.Or(s.DLQName, "{queue}.dlq"),
		SuspectsName: cmp.Or(s.SuspectsName, "{queue}.suspects"),
		Prefix:       cmp.Or(s.Prefix, "millpond"),
	}
}

// Validate says what is wrong with the scheme, if anything.
func (s Scheme) Validate() error {
	s = s.withDefaults()
	for _, f := range []struct {
		field, pattern string
		queues, delays int
		want           string
	}{
		{"TierName", s.TierName, 1, 1, "{queue} and {delay} once each"},
		{"DLQName", s.DLQName, 1, 0, "{queue} once, some text beside it, and no {delay}"},
		{"SuspectsName", s.SuspectsName, 1, 0, "{queue} once, some text beside it, and no {delay}"},
		{"Prefix", s.Prefix, 0, 0, "plain text"},
	} {
		switch {
		case strings.Count(f.pattern, "{queue}") != f.queues, strings.Count(f.pattern, "{delay}") != f.delays, f.pattern == "{queue}":
			return fmt.Errorf("%s is %q; it needs %s", f.field, f.pattern, f.want)
		case len(f.pattern) > maxPattern:
			return fmt.Errorf("%s is %d bytes long; use at most %d", f.field, len(f.pattern), maxPattern)
		case strings.HasPrefix(f.pattern+".", "amq."):
			return fmt.Errorf(`%s is %q; the broker reserves names that start with "amq."`, f.field, f.pattern)
		}
	}
	if s.DLQName == s.SuspectsName {
		return fmt.Errorf("DLQName and SuspectsName are both %q; they must differ", s.DLQName)
	}
	return nil
}

// CheckName says why name cannot be that of a queue or exchange, in words that follow "… is ".
func CheckName(name string) error {
	switch {
	case strings.TrimSpace(name) == "":
		return fmt.Errorf("blank (%q)", name)
	case len(name) > MaxName:
		return fmt.Errorf("%d bytes long (%.30q…); the broker's limit is %d", len(name), name, MaxName)
	case !utf8.ValidString(name) || strings.ContainsAny(name, "\r\n"):
		return fmt.Errorf("%q; use UTF-8 with no line breaks", name)
	}
	return nil
}

func fill(pattern, queue string) string {
	if room := MaxName - len(pattern) + len("{queue}"); len(queue) > room {
		queue = strings.ToValidUTF8(queue[:room-digestLength-1], "") + "~" + nameDigest(queue)
	}
	return strings.Replace(pattern, "{queue}", queue, 1)
}

func nameDigest(queue string) string { return digest.Of(nil, queue)[:digestLength] }

// prioritySuffix keeps priorities in separate delay queues. Mixed in one, the high
// ones expire first and starve the rest.
func prioritySuffix(priority uint8) string {
	if priority == 0 {
		return ""
	}
	return ".p" + strconv.Itoa(int(priority))
}
