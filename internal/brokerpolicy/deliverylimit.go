package brokerpolicy

import (
	"math"
	"slices"

	"github.com/millpond-go/millpond/internal/management"
)

// NoLimit is a delivery limit that is never reached.
const NoLimit = math.MaxInt32

// DeliveryLimit returns the lowest limit that the policies may give a quorum queue, or [NoLimit].
// It is certain if they give one however the broker chooses among them, so that no default applies.
func (s *Survey) DeliveryLimit(queue string) (limit int, certain bool) {
	limit = NoLimit
	for _, policies := range []ranking{s.ordinary, s.operator} {
		allSet := slices.ContainsFunc(policies, func(policy ranked) bool {
			matches, _ := policy.match(queue)
			return matches
		})
		for _, policy := range policies.candidates(queue) {
			n, set := management.Number(policy.Definition, "delivery-limit")
			if allSet = allSet && set; set && n >= 0 {
				limit = int(min(int64(limit), n))
			}
		}
		certain = certain || allSet
	}
	return limit, certain
}
