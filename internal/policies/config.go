// Package policies is the part of a pond that needs no broker: it picks each handler's policy and
// nests the middlewares. The real pond and millpondtest's share it.
package policies

import (
	"cmp"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"

	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/limit"
	"github.com/millpond-go/millpond/middleware/order"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

// Config has those fields of millpond.Config that are not policies and need no broker.
type Config struct {
	AMQP      amqp.Config
	OnOutcome func(delivery.Outcome)
	Logger    *slog.Logger
}

// fields are those of millpond.Policy, which describes them.
type fields = struct {
	Retry   retry.Config
	Dedup   dedup.Config
	Poison  poison.Config
	Brake   brake.Config
	Order   order.Config
	Limit   limit.Config
	Timeout time.Duration `json:",omitzero" yaml:",omitempty"`
	Skip    bool
}

type policy fields

func (p policy) or(parent policy) policy {
	return policy{
		Retry: p.Retry.Or(parent.Retry), Dedup: p.Dedup.Or(parent.Dedup), Poison: p.Poison.Or(parent.Poison),
		Brake: p.Brake.Or(parent.Brake), Order: p.Order.Or(parent.Order), Limit: p.Limit.Or(parent.Limit),
		Timeout: cmp.Or(p.Timeout, parent.Timeout), Skip: p.Skip,
	}
}
