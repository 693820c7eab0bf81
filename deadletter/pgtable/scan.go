package pgtable

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	amqp091 "github.com/rabbitmq/amqp091-go"

	"github.com/millpond-go/millpond/deadletter"
	"github.com/millpond-go/millpond/internal/archive"
)

const (
	pageBytes     = 16 << 20
	removeTimeout = 30 * time.Second

	selected = `queue = $1 AND (cardinality($2::text[]) = 0 OR id = ANY ($2) OR uuid = ANY ($2))`
	pageSQL  = `SELECT seq, envelope, body FROM {table} WHERE seq = ANY ($1) ORDER BY seq`
)

// Counts implements [deadletter.Store].
func (t *Table) Counts(ctx context.Context) (map[string]int, error) {
	counts := map[string]int{}
	var queue string
	var n int
	rows, _ := t.pool.Query(ctx, t.names.Replace(`SELECT queue, count(*) FROM {table} GROUP BY queue`))
	_, err := pgx.ForEachRow(rows, []any{&queue, &n}, func() error {
		counts[queue] = n
		return nil
	})
	return counts, t.explain(err)
}

// Scan implements [deadletter.Store]. It visits the oldest first.
func (t *Table) Scan(ctx context.Context, scan deadletter.Scan) error {
	queue, ids := searchable(scan.Queue), []string{}
	for _, id := range scan.IDs {
		ids = append(ids, searchable(id))
	}
	var total int
	var last int64
	err := t.pool.QueryRow(ctx, t.names.Replace(`SELECT count(*), coalesce(max(seq), 0) FROM {table} WHERE `+selected), queue, ids).Scan(&total, &last)
	if err != nil {
		return t.explain(err)
	}
	next := t.names.Replace(`SELECT seq, octet_length(body) FROM {table} WHERE ` + selected + ` AND seq > $3 AND seq <= $4 ORDER BY seq LIMIT $5`)
	for after := int64(0); after < last; {
		var seqs []int64
		var seq int64
		var size, bytes int
		rows, _ := t.pool.Query(ctx, next, queue, ids, after, last, scan.MaxPage)
		_, err := pgx.ForEachRow(rows, []any{&seq, &size}, func() error {
			if bytes < pageBytes {
				seqs, bytes, after = append(seqs, seq), bytes+size, seq
			}
			return nil
		})
		if err != nil || len(seqs) == 0 {
			return t.explain(err)
		}
		if err := t.visit(ctx, scan, seqs, total); err != nil {
			return err
		}
	}
	return nil
}

func (t *Table) visit(ctx context.Context, scan deadletter.Scan, seqs []int64, total int) error {
	if !scan.Removes {
		page, _, err := readPage(t.pool.Query(ctx, t.names.Replace(pageSQL), seqs))
		if err != nil {
			return t.explain(err)
		}
		_, err = scan.Visit(page, total)
		return err
	}
	tx, err := t.pool.Begin(ctx)
	if err != nil {
		return t.explain(err)
	}
	defer tx.Rollback(ctx) //nolint:errcheck // nothing to undo after a commit
	page, seqs, err := readPage(tx.Query(ctx, t.names.Replace(pageSQL+` FOR UPDATE`), seqs))
	if err != nil {
		return t.explain(err)
	}
	remove, visitErr := scan.Visit(page, total)
	gone := make([]int64, len(remove))
	for i, place := range remove {
		gone[i] = seqs[place]
	}
	// What was replayed must go even after a cancellation, or it would be sent twice.
	removing, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	if _, err = tx.Exec(removing, t.names.Replace(`DELETE FROM {table} WHERE seq = ANY ($1)`), gone); err == nil {
		err = tx.Commit(removing)
	}
	if err != nil {
		return errors.Join(t.explain(err), ctx.Err())
	}
	return visitErr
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
