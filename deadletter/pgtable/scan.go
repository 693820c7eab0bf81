package pgtable

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/archive"
)

const (
	removeTimeout = 30 * time.Second

	soughtIDs = `SELECT lower(unnest($2::text[]))`
	selected  = `queue = $1 AND (cardinality($2::text[]) = 0 OR id IN (` + soughtIDs + `) OR lower(btrim(uuid)) IN (` + soughtIDs + `))`
	pageSQL   = `SELECT seq, envelope, body FROM {table} WHERE seq = ANY ($1) ORDER BY seq`
)

// Counts implements [deadletter.Store].
func (t *Table) Counts(ctx context.Context) (map[string]int, error) {
	counts := map[string]int{}
	var queue string
	var n int
	rows, _ := t.pool.Query(ctx, t.sql.Expand(`SELECT queue, count(*) FROM {table} GROUP BY queue`))
	_, err := pgx.ForEachRow(rows, []any{&queue, &n}, func() error {
		counts[queue] = n
		return nil
	})
	return counts, t.sql.Explain(err)
}

// Scan implements [deadletter.Store]. It visits the oldest first.
func (t *Table) Scan(ctx context.Context, scan deadletter.Scan) error {
	queue, ids := searchable(scan.Queue), []string{}
	for _, id := range scan.IDs {
		ids = append(ids, searchable(strings.TrimSpace(id)))
	}
	var total int
	var last int64
	err := t.pool.QueryRow(ctx, t.sql.Expand(`SELECT count(*), coalesce(max(seq), 0) FROM {table} WHERE `+selected), queue, ids).Scan(&total, &last)
	if err != nil {
		return t.sql.Explain(err)
	}
	next := t.sql.Expand(`SELECT seq, octet_length(body) FROM {table} WHERE ` + selected + ` AND seq > $3 AND seq <= $4 ORDER BY seq LIMIT $5`)
	for after, limit := int64(0), scan.MaxPage; after < last; {
		var seqs []int64
		var seq int64
		var size, bytes int
		rows, _ := t.pool.Query(ctx, next, queue, ids, after, last, limit)
		_, err := pgx.ForEachRow(rows, []any{&seq, &size}, func() error {
			if bytes < scan.MaxBytes {
				seqs, bytes = append(seqs, seq), bytes+size
			}
			return nil
		})
		if err != nil || len(seqs) == 0 {
			return t.sql.Explain(err)
		}
		seen, err := t.visit(ctx, scan, seqs, total)
		if err != nil {
			return err
		}
		// A visitor that leaves most of a page is given shorter ones, to spare reading rows again.
		after, limit = seqs[seen-1], min(scan.MaxPage, 8*seen)
	}
	return nil
}

// visit returns how many of the wanted rows it has got past.
func (t *Table) visit(ctx context.Context, scan deadletter.Scan, wanted []int64, total int) (int, error) {
	query, lock := t.pool.Query, ""
	var tx pgx.Tx
	if scan.Removes {
		var err error
		if tx, err = t.pool.Begin(ctx); err != nil {
			return 0, t.sql.Explain(err)
		}
		defer tx.Rollback(ctx) //nolint:errcheck // nothing to undo after a commit
		query, lock = tx.Query, ` FOR UPDATE`
	}
	page, seqs, err := readPage(query(ctx, t.sql.Expand(pageSQL+lock), wanted))
	if err != nil {
		return 0, t.sql.Explain(err)
	}
	seen, remove, visitErr := scan.Visit(page, total)
	passed := len(wanted) // some may have been removed meanwhile
	if seen < len(page) {
		passed = slices.Index(wanted, seqs[seen])
	}
	if !scan.Removes {
		return passed, visitErr
	}
	gone := make([]int64, len(remove))
	for i, place := range remove {
		gone[i] = seqs[place]
	}
	// What was replayed must go even after a cancellation, or it would be sent twice.
	removing, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	if _, err = tx.Exec(removing, t.sql.Expand(`DELETE FROM {table} WHERE seq = ANY ($1)`), gone); err == nil {
		err = tx.Commit(removing)
	}
	if err != nil {
		return 0, errors.Join(t.sql.Explain(err), ctx.Err())
	}
	return passed, visitErr
}

func readPage(rows pgx.Rows, err error) (page []amqp091.Delivery, seqs []int64, _ error) {
	if err != nil {
		return nil, nil, err
	}
	page, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (d amqp091.Delivery, err error) {
		var seq int64
		var envelope archive.Envelope
		if err = row.Scan(&seq, &envelope, &d.Body); err == nil {
			d, err = envelope.Delivery(d.Body)
		}
		if seqs = append(seqs, seq); err != nil {
			err = fmt.Errorf("row %d: %w", seq, err)
		}
		return d, err
	})
	return page, seqs, err
}
