package retry

import (
	"errors"
	"fmt"
	"time"
)

// ErrExhausted matches every error that retry has given up on.
var ErrExhausted = errors.New("retries exhausted")

// exhaustedError keeps the handler's own text, which becomes the parked message's reason.
type exhaustedError struct{ error }

func (e exhaustedError) Unwrap() error        { return e.error }
func (e exhaustedError) Is(target error) bool { return target == ErrExhausted }

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// Permanent marks err as one that no retry can fix, so the message is given up at once.
// Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return permanentError{err}
}

// IsPermanent reports whether err was marked by [Permanent].
func IsPermanent(err error) bool {
	_, ok := errors.AsType[permanentError](err)
	return ok
}

type afterError struct {
	error
	delay time.Duration
}

func (e afterError) Unwrap() error { return e.error }

// After is err with a delay of its own for the next retry, such as a server's Retry-After.
// It spends a retry like any failure. The delay is kept between 10ms and a year.
// After(nil, d) is nil.
func After(err error, delay time.Duration) error {
	if err == nil {
		return nil
	}
	return afterError{err, delay}
}

type snoozeError struct{ delay time.Duration }

func (e snoozeError) Error() string { return fmt.Sprintf("snoozed for %s", e.delay) }

// Snooze asks for the message again later. It is no failure and spends no retry.
// The delay is kept between 100ms and a year.
func Snooze(delay time.Duration) error { return snoozeError{delay} }

// AsksToWait reports whether err came from [After] or [Snooze].
func AsksToWait(err error) bool {
	_, isAfter := errors.AsType[afterError](err)
	return isAfter || IsSnooze(err)
}

// IsSnooze reports whether err came from [Snooze].
func IsSnooze(err error) bool {
	_, ok := errors.AsType[snoozeError](err)
	return ok
}
