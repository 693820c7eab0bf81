package console

import (
	"context"
	"net/http"
	"slices"

	"github.com/millpond-go/millpond/deadletter"
)

// action is what an operation does.
type action struct {
	// Name is that of the view which asks about it.
	Name             string
	Verb, Doing, Did string
	// Effect is what a confirmation says of it.
	Effect string
	Tone   tone
	// Sends says that it publishes copies of the messages, and Replays that they are of parked ones.
	Sends, Replays bool
	// OnQueue says that it is done to the work queue, and not to messages.
	OnQueue bool
	// OnKey says that it is done to one blocked key, and takes however many messages that has.
	OnKey bool
	run   func(context.Context, *Console, request, func(progress)) (progress, error)
}

type progress = deadletter.Progress

var (
	replay = &action{
		Name: "replay", Verb: "Replay", Doing: "Replaying", Did: "Replayed", Tone: good, Sends: true, Replays: true,
		Effect: "A message that failed goes back to the one queue that failed it, with a fresh budget of retries.",
		run: func(ctx context.Context, c *Console, r request, onProgress func(progress)) (progress, error) {
			return c.parked(r.Selection.Queue).Replay(ctx, r.filter, deadletter.ReplayOptions{Rate: r.Rate, OnProgress: onProgress})
		},
	}
	edit = &action{
		Name: "edit", Verb: "Edit", Doing: "Editing and replaying", Did: "Edited and replayed", Sends: true, Replays: true,
		run: func(ctx context.Context, c *Console, r request, onProgress func(progress)) (progress, error) {
			return c.parked(r.Selection.Queue).ReplayEdited(ctx, r.correction.original, r.correction.Edit, deadletter.ReplayOptions{OnProgress: onProgress})
		},
	}
	purge = &action{
		Name: "purge", Verb: "Delete", Doing: "Deleting", Did: "Deleted", Tone: bad,
		Effect: "This cannot be undone.",
		run: func(ctx context.Context, c *Console, r request, onProgress func(progress)) (progress, error) {
			return c.source(r.Selection).Purge(ctx, r.filter, deadletter.PurgeOptions{OnProgress: onProgress})
		},
	}
	wake = &action{
		Name: "wake", Verb: "Wake", Doing: "Waking", Did: "Woke", Tone: good, Sends: true,
		Effect: "Each goes to its work queue now, and keeps its count of retries.",
		run: func(ctx context.Context, c *Console, r request, onProgress func(progress)) (progress, error) {
			return c.client.Waiting(r.Selection.Queue).Wake(ctx, r.filter, deadletter.WaitingOptions{OnProgress: onProgress})
		},
	}
	park = &action{
		Name: "park", Verb: "Park", Doing: "Parking", Did: "Parked", Tone: warning, Sends: true,
		Effect: "Each stops waiting and is parked, with its last error as the reason. It can be replayed later.",
		run: func(ctx context.Context, c *Console, r request, onProgress func(progress)) (progress, error) {
			return c.client.Waiting(r.Selection.Queue).Park(ctx, r.filter, deadletter.WaitingOptions{OnProgress: onProgress})
		},
	}
	pause = &action{
		Name: "pause", Verb: "Pause", Doing: "Pausing", Did: "Paused", Tone: warning, OnQueue: true,
		Effect: "Within a few seconds, every instance stops taking this queue's messages, and new instances start paused. The messages stay in the queue until it is resumed.",
		run: func(ctx context.Context, c *Console, r request, _ func(progress)) (progress, error) {
			return progress{}, c.client.Pause(ctx, r.Selection.Queue)
		},
	}
	resume = &action{
		Name: "resume", Verb: "Resume", Doing: "Resuming", Did: "Resumed", Tone: good, OnQueue: true,
		Effect: "Within a few seconds, every instance takes this queue's messages again.",
		run: func(ctx context.Context, c *Console, r request, _ func(progress)) (progress, error) {
			return progress{}, c.client.Resume(ctx, r.Selection.Queue)
		},
	}

	actions = []*action{replay, edit, purge, wake, park, pause, resume, replayKey, skipKey}
)

// actionOf is the action that a request's view is about, or nil.
func actionOf(r *http.Request) *action {
	name := r.URL.Query().Get("view")
	if at := slices.IndexFunc(actions, func(a *action) bool { return a.Name == name }); at >= 0 {
		return actions[at]
	}
	return nil
}

// Counted reports that it is held to a count of messages.
func (a *action) Counted() bool { return !a.OnQueue && !a.OnKey }

// scope is the same for two selections to which a does the same.
func (a *action) scope(s selection) string {
	if a.OnQueue {
		return s.Queue
	}
	return s.key()
}

// Actions are those that a list of s has buttons for.
func (s selection) Actions() []*action {
	if s.Waiting {
		return []*action{purge, park, wake}
	}
	return []*action{purge, replay}
}

func (c *Console) allows(a *action, s selection) bool {
	if a.OnQueue {
		return c.isWorkQueue(s.Queue)
	}
	if a.OnKey {
		return c.isWorkQueue(s.Queue) && s.OrderKey() != ""
	}
	return slices.Contains(s.Actions(), a) || (a == edit && !s.Waiting)
}
