// Package cause reduces the text of an error to what failures of one kind share.
package cause

import (
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	maxLength = 300
	// joiners hold an ID, an address or a host name together.
	joiners = "-_.@+"
	// maxLabel is how far back to look for the words that introduce a code.
	maxLabel = 24
)

// unspaced are the scripts in which a number touches the words around it.
var unspaced = []*unicode.RangeTable{unicode.Han, unicode.Hiragana, unicode.Katakana, unicode.Hangul, unicode.Thai, unicode.Lao, unicode.Khmer, unicode.Myanmar}

var (
	// nameWithDigits matches such names as s3, ec2, k8s, int64, x509 and AmazonS3Exception.
	nameWithDigits = regexp.MustCompile(`^(?i:[a-z]{1,3}\d[a-z]?|(u?int|float|utf|sha|base|aes|oauth|http|sqlite|route)\d{1,3}|x509|\w+(exception|error))$`)
	oracleCode     = regexp.MustCompile(`^ORA-\d{5}$`)

	// These end the text before a code. A bare "code" may be a postal or a discount code, so it introduces only short ones.
	codeLabel      = regexp.MustCompile(`(?i)((sqlstate|errno|status|(err|error|status)[ _-]?code|状态码|错误码)[ :：="'(\[]*|(error|exception) \(?)$`)
	shortCodeLabel = regexp.MustCompile(`(?i)(code|http(/[\d.]+)?)[ :：="'(\[]*$`)
	statusLabel    = regexp.MustCompile(`(?i)(error|returned|respon[a-z]+|replied|received|got|with|返回|错误)[ :：="'(\[]*$`)
)

// Of returns the first line of a reason with each ID and number replaced by "#". It keeps those
// that tell failures apart: status and error codes, and names such as s3.
func Of(reason string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(reason), "\n")
	var cause strings.Builder
	for at := 0; at < len(line) && cause.Len() < maxLength; {
		word := firstWord(line[at:])
		kept := mask(word, line[:at], line[at+len(word):])
		cause.WriteString(kept[:min(len(kept), maxLength)])
		at += len(word)
	}
	return strings.ToValidUTF8(strings.TrimSpace(cause.String()), "\uFFFD")
}

// firstWord is the word that starts text, without a full stop after it, or else its first character.
func firstWord(text string) string {
	end := strings.IndexFunc(text, func(r rune) bool {
		isLetter := unicode.IsLetter(r) && (r < utf8.RuneSelf || !unicode.In(r, unspaced...))
		return !isLetter && !unicode.IsDigit(r) && !strings.ContainsRune(joiners, r)
	})
	switch {
	case end < 0:
		end = len(text)
	case end == 0:
		_, end = utf8.DecodeRuneInString(text)
	}
	if word := strings.TrimRight(text[:end], "."); word != "" {
		return word
	}
	return text[:end]
}

func mask(word, before, after string) string {
	switch {
	case len(word) > 1 && strings.Contains(word, "@"):
		return "#"
	case !hasDigit(word), isCode(word, before, after), isName(word):
		return word
	}
	if service, _, _ := strings.Cut(word, "."); hasDigit(service) && isName(service) { // s3.eu-west-1.amazonaws.com
		return service + ".#"
	}
	return "#"
}

func hasDigit(text string) bool { return strings.ContainsFunc(text, unicode.IsDigit) }

func isName(word string) bool {
	for part := range strings.FieldsFuncSeq(word, func(r rune) bool { return strings.ContainsRune(joiners, r) }) {
		if hasDigit(part) && (len(part) > maxLength || unicode.IsDigit(rune(part[0])) || !nameWithDigits.MatchString(part)) {
			return false
		}
	}
	return true
}

// isCode tells a status or an error code from an ID or an amount by the words around it.
func isCode(word, before, after string) bool {
	if len(word) > len("23505") {
		return oracleCode.MatchString(word)
	}
	label := before[max(0, len(before)-maxLabel):]
	if codeLabel.MatchString(label) {
		return true
	}
	number, err := strconv.Atoi(word)
	if err != nil || len(word) > len("404") {
		return false
	}
	status := http.StatusText(number)
	switch {
	case shortCodeLabel.MatchString(label), status != "" && strings.HasPrefix(strings.TrimLeft(after, " :(["), status):
		return true
	case status == "" || number < http.StatusBadRequest:
		return false
	}
	return statusLabel.MatchString(label) || (strings.HasSuffix(label, ": ") && strings.Contains(strings.ToLower(before), "http"))
}
