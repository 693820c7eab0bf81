package main

import (
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millpond-go/millpond/middleware/dedup/pgstore"
)

const (
	postgresPool = 32
	writeEffect  = "INSERT INTO bench_effects VALUES (now())"
)

var (
	storeTable = pgstore.Config{Table: "bench_dedup"}
	inboxTable = pgstore.Config{Table: "bench_inbox"}
)

// createTables makes Millpond's tables, which the baselines use too. Its result drops them and closes pool.
func createTables(pool *pgxpool.Pool) (closeStore func()) {
	const drop = "DROP TABLE IF EXISTS bench_dedup, bench_inbox, bench_effects;"
	must(pool.Exec(background, drop+must(pgstore.New(pool, storeTable)).SQL()+must(pgstore.NewInbox(pool, inboxTable)).SQL()+
		"CREATE TABLE bench_effects (at timestamptz)"))
	return func() {
		must(pool.Exec(background, drop))
		pool.Close()
	}
}

// statementPerStep is hand-written dedup: an INSERT before, and an UPDATE or DELETE after.
func statementPerStep(at servers) (once, func()) {
	pool := at.newPostgres(postgresPool)
	return func(key string, handle func() error) error {
		if must(pool.Exec(background, `INSERT INTO bench_dedup AS t VALUES ($1, 'running', now() + $2)
			ON CONFLICT (key) DO UPDATE SET owner = 'running', expires_at = now() + $2 WHERE t.expires_at < now()`, key, lease)).RowsAffected() == 0 {
			return nil
		}
		err := handle()
		if err != nil {
			must(pool.Exec(background, `DELETE FROM bench_dedup WHERE key = $1`, key))
		} else {
			must(pool.Exec(background, `UPDATE bench_dedup SET owner = NULL, expires_at = now() + $2 WHERE key = $1`, key, window))
		}
		return err
	}, createTables(pool)
}

// plainInbox is a hand-written inbox: BEGIN, an INSERT of the key, the handler's statements, and COMMIT.
func plainInbox(statements ...string) handWritten {
	return func(at servers) (once, func()) {
		pool := at.newPostgres(postgresPool)
		return func(key string, handle func() error) error {
			var handleErr error
			err := pgx.BeginFunc(background, pool, func(tx pgx.Tx) error {
				if must(tx.Exec(background, `INSERT INTO bench_inbox VALUES ($1, NULL, now() + $2) ON CONFLICT DO NOTHING`, key, window)).RowsAffected() == 0 {
					return nil
				}
				for _, statement := range statements {
					must(tx.Exec(background, statement))
				}
				handleErr = handle()
				return handleErr
			})
			if handleErr == nil {
				check(err)
			}
			return err
		}, createTables(pool)
	}
}
