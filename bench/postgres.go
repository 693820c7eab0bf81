package main

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/middleware/dedup"
)

const postgresPool = 32

// statementPerStep is hand-written Postgres dedup, on a table like Millpond's own.
type statementPerStep struct {
	dedup.Store
	pool *pgxpool.Pool
}

func inPostgresUnbatched() (dedup.Config, func()) {
	config, closeStore := inPostgres()
	pool := newPostgres(postgresPool)
	config.Store = statementPerStep{config.Store, pool}
	return config, func() {
		pool.Close()
		closeStore()
	}
}

func (s statementPerStep) Claim(ctx context.Context, key, owner string, lease time.Duration) (dedup.State, error) {
	err := s.pool.QueryRow(ctx, `INSERT INTO bench_dedup AS t (key, owner, expires_at) VALUES ($1, $2, now() + $3)
		ON CONFLICT (key) DO UPDATE SET owner = $2, expires_at = now() + $3 WHERE t.expires_at < now() RETURNING 1`, key, owner, lease).Scan(new(int))
	if errors.Is(err, pgx.ErrNoRows) {
		return dedup.InFlight, nil
	}
	return dedup.Claimed, err
}

func (s statementPerStep) Commit(ctx context.Context, key string, window time.Duration) error {
	_, err := s.pool.Exec(ctx, `UPDATE bench_dedup SET owner = NULL, expires_at = now() + $2 WHERE key = $1`, key, window)
	return err
}

func (s statementPerStep) Release(ctx context.Context, key, owner string) error {
	_, err := s.pool.Exec(ctx, `DELETE FROM bench_dedup WHERE key = $1 AND owner = $2`, key, owner)
	return err
}
