package console

import (
	"context"
	"errors"
	"net/http"

	"github.com/millpond-go/millpond/deadletter"
)

// orderKeyField names the filter that also says which key a page is about.
const orderKeyField = "key"

var (
	replayKey = &action{
		Name: "replay-key", Verb: "Replay", Doing: "Replaying", Did: "Replayed", Tone: good, Sends: true, OnKey: true,
		Effect: "Its parked messages are replayed and its waiting ones are woken, and they run in their order. A message that was skipped stays parked.",
		run: func(ctx context.Context, c *Console, r request, onProgress func(progress)) (progress, error) {
			return c.client.Order(r.Selection.Queue).Replay(ctx, r.key.Key, deadletter.KeyOptions{OnProgress: onProgress})
		},
	}
	skipKey = &action{
		Name: "skip-key", Verb: "Skip", Doing: "Skipping", Did: "Skipped", Tone: bad, Sends: true, OnKey: true,
		Effect: "The first message stays parked, or is parked if it waits, and the rest run at once without it. If it is replayed later, it runs behind them.",
		run: func(ctx context.Context, c *Console, r request, onProgress func(progress)) (progress, error) {
			return c.client.Order(r.Selection.Queue).Skip(ctx, r.key, deadletter.SkipOptions{OnProgress: onProgress})
		},
	}
)

// OrderKey is the key that s is narrowed to, if any.
func (s selection) OrderKey() string { return s.typed[orderKeyField] }

// OfKey is every message of a key that is in the state of those of s.
func (s selection) OfKey(key string) selection {
	s = s.All()
	s.typed = map[string]string{orderKeyField: key}
	return s
}

// keysPage is the blocked keys of an ordered queue.
type keysPage struct {
	Flow  flow
	Keys  []deadletter.BlockedKey
	Total int
	Err   error
}

func (c *Console) showKeys(w http.ResponseWriter, r *http.Request, s selection) error {
	p, order := keysPage{Flow: newFlow(c.counts(r.Context()), s)}, c.client.Order(s.Queue)
	if s.OrderKey() == "" {
		p.Keys, p.Total, p.Err = order.List(r.Context(), pageSize)
	} else if key, err := order.Get(r.Context(), s.OrderKey()); err == nil {
		p.Keys, p.Total = []deadletter.BlockedKey{key}, 1
	} else if !errors.Is(err, deadletter.ErrNotBlocked) {
		p.Err = err
	}
	return c.show(w, page{template: "keys", Selection: s, refresh: idleRefresh, Content: p})
}

type keyConfirmation struct {
	confirmation
	Key deadletter.BlockedKey
}

func (c *Console) confirmKey(w http.ResponseWriter, r *http.Request, s selection) error {
	key, err := c.client.Order(s.Queue).Get(r.Context(), s.OrderKey())
	if errors.Is(err, deadletter.ErrNotBlocked) {
		return refusal{http.StatusNotFound, "This key is not blocked now."}
	} else if err != nil {
		return err
	}
	q := keyConfirmation{confirmation{Action: actionOf(r)}, key}
	q.Earlier = lastLike(c.operationsOn(s.Queue), q.Action, s)
	return c.show(w, page{template: "confirm-key", Selection: s, Content: q})
}

// startOnKey holds a skip to the message that was first when it was asked about.
func (c *Console) startOnKey(w http.ResponseWriter, r *http.Request, s selection) error {
	a, key := actionOf(r), deadletter.BlockedKey{Key: s.OrderKey(), First: r.PostFormValue("first")}
	if key.First == "" {
		return refusal{http.StatusBadRequest, "The form must name the key's first message."}
	}
	return c.start(w, r, request{ID: requestID(a, s, key.First, r.PostFormValue("earlier")), Action: a, Selection: s, key: key})
}
