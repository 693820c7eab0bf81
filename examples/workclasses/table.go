package main

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/middleware/poison"
)

// parkInTable keeps failed orders where SQL can search them:
//
//	SELECT parked, reason, retries, body FROM millpond_dead_letters WHERE queue = 'orders';
func parkInTable(ctx context.Context, pool *pgxpool.Pool) (poison.Action, error) {
	table, err := pgtable.New(pool, pgtable.Config{})
	if err != nil {
		return poison.Action{}, err
	}
	return poison.ParkIn(table), table.CreateTable(ctx)
}
