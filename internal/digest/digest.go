// Package digest makes the short collision-resistant names used in dedup keys and origin stamps.
package digest

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
)

// Of digests body and fields to 32 URL-safe characters (192 bits of SHA-256).
// Stores and messages hold the result, so it is a stored format.
func Of(body []byte, fields ...string) string {
	// Lengths keep ("ab", "c") apart from ("a", "bc").
	head := binary.AppendUvarint(make([]byte, 0, 256), uint64(len(fields)))
	for _, field := range fields {
		head = append(binary.AppendUvarint(head, uint64(len(field))), field...)
	}
	hash := sha256.New()
	hash.Write(head)
	hash.Write(body)
	return base64.RawURLEncoding.EncodeToString(hash.Sum(head[:0])[:24])
}

// IsValid reports whether text has the form of a digest.
func IsValid(text string) bool {
	sum, err := base64.RawURLEncoding.DecodeString(text)
	return err == nil && len(sum) == 24
}
