package brokerpolicy

import (
	"github.com/millpond-go/millpond/topology"

	"github.com/millpond-go/millpond/internal/layout"
)

// ShieldsOf returns the names of those policies that are a work queue's shields.
func ShieldsOf(scheme topology.Scheme, workQueue string, policies []topology.BrokerPolicy) []string {
	names, kinds := []string{}, layout.Of(scheme).Patterns(workQueue)
	for _, policy := range policies {
		for kind := range kinds {
			if policy.Name == shieldPrefix+workQueue+"."+kind {
				names = append(names, policy.Name)
			}
		}
	}
	return names
}
