// Package onekey serves a store's single-key methods as batches of one.
package onekey

// Answer returns the only answer of a batch, or its error.
func Answer[T any](answers []T, err error) (answer T, _ error) {
	if err != nil {
		return answer, err
	}
	return answers[0], nil
}
