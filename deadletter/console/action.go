package console

import (
	"context"
	"slices"

	"github.com/millpond-go/millpond/deadletter"
)

// action is what an operation does to messages.
type action struct {
	// Name is that of the view which asks about it.
	Name             string
	Verb, Doing, Did string
	// Sends says that it publishes the messages, and so has a rate.
	Sends bool
	run   func(context.Context, *deadletter.Source, request, func(deadletter.Progress)) (deadletter.Progress, error)
}

var (
	replay = &action{
		Name: "replay", Verb: "Replay", Doing: "Replaying", Did: "Replayed", Sends: true,
		run: func(ctx context.Context, source *deadletter.Source, r request, onProgress func(deadletter.Progress)) (deadletter.Progress, error) {
			return source.Replay(ctx, r.filter, deadletter.ReplayOptions{Rate: r.Rate, OnProgress: onProgress})
		},
	}
	edit = &action{
		Name: "edit", Verb: "Edit", Doing: "Editing and replaying", Did: "Edited and replayed", Sends: true,
		run: func(ctx context.Context, source *deadletter.Source, r request, onProgress func(deadletter.Progress)) (deadletter.Progress, error) {
			return source.ReplayEdited(ctx, r.correction.original, r.correction.Edit, deadletter.ReplayOptions{OnProgress: onProgress})
		},
	}
	purge = &action{
		Name: "purge", Verb: "Delete", Doing: "Deleting", Did: "Deleted",
		run: func(ctx context.Context, source *deadletter.Source, r request, onProgress func(deadletter.Progress)) (deadletter.Progress, error) {
			return source.Purge(ctx, r.filter, deadletter.PurgeOptions{OnProgress: onProgress})
		},
	}

	actions = map[string]*action{replay.Name: replay, purge.Name: purge}
)

func (c *Console) source(s selection) *deadletter.Source {
	if c.isForeign(s.Queue) {
		return c.client.Foreign(s.Queue)
	}
	return c.client.Source(s.Queue)
}

func (c *Console) isForeign(queue string) bool { return slices.Contains(c.config.Foreign, queue) }
