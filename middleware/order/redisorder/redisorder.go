// Package redisorder keeps the state of ordered queues in Redis 6.2 or later: one node, Sentinel,
// Cluster or a Ring.
//
// Each queue is one hash, with no expiry. If Redis loses it, the queue's owner writes it again.
// If the owner is gone too, blocked keys may go on out of order; no message is lost.
package redisorder

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/millpond-go/millpond/internal/callnumber"
	"github.com/millpond-go/millpond/internal/rediscall"
	"github.com/millpond-go/millpond/internal/span"
)

// These are a stored format, with the fields owner, until and call. The lease shares a hash with
// the records, so that Redis cannot lose them without the owner noticing.
const (
	defaultPrefix = "millpond:order:"
	recordPrefix  = "r:"
)

// Reads are scripts too, since a client may send plain ones to a replica that lags.
// Each script answers with a list of texts.
const (
	readLease = `local lease = redis.call('HMGET', KEYS[1], 'owner', 'until', 'call')
local owner = lease[1] or ''
`
	ownerScript = readLease + `return {owner}`

	// It takes an owner, a call number and a TTL in milliseconds.
	leaseScript = readLease + `local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if owner ~= ARGV[1] then
	if now < tonumber(lease[2] or 0) then return {owner, '` + refused + `'} end
	redis.call('HSET', KEYS[1], 'owner', ARGV[1], 'call', ARGV[2])
end
redis.call('HSET', KEYS[1], 'until', string.format('%.0f', now + ARGV[3]))
return {owner, '` + done + `'}`

	// It takes an owner, a call number, the count of fields to delete, those fields, and pairs
	// to write. It goes in steps because unpack has a limit.
	saveScript = readLease + `if owner ~= '' then
	if owner ~= ARGV[1] then return {'` + refused + `'} end
	if tonumber(ARGV[2]) < tonumber(lease[3]) then return {'` + overtaken + `'} end
	redis.call('HSET', KEYS[1], 'call', ARGV[2])
end
local function each(command, from, to)
	for i = from, to, 2000 do redis.call(command, KEYS[1], unpack(ARGV, i, math.min(i + 1999, to))) end
end
each('HSET', 4 + ARGV[3], #ARGV)
each('HDEL', 4, 3 + ARGV[3])
return {'` + done + `'}`

	// It takes a cursor, and returns pairs, the next cursor and the count of all records.
	loadScript = readLease + `local page = redis.call('HSCAN', KEYS[1], ARGV[1], 'MATCH', '` + recordPrefix + `*', 'COUNT', 1000)
table.insert(page[2], page[1])
table.insert(page[2], tostring(redis.call('HLEN', KEYS[1]) - (owner == '' and 0 or #lease)))
return page[2]`

	done      = "done"
	refused   = "refused"
	overtaken = "overtaken"
)

// Store is an order.Store in Redis. It needs no closing.
type Store struct {
	client redis.UniversalClient
	prefix string
}

// New returns a store on client, whose keys start with "millpond:order:".
func New(client redis.UniversalClient) *Store {
	return &Store{client: client, prefix: defaultPrefix}
}

// WithPrefix returns a store on the same client whose keys start with prefix instead.
// Use it where queues of one name, on different brokers, share a Redis.
func (s *Store) WithPrefix(prefix string) *Store {
	return &Store{client: s.client, prefix: prefix}
}

// Owner implements order.Store.
func (s *Store) Owner(ctx context.Context, queue string) (string, error) {
	answer, err := s.run(ctx, ownerScript, queue)
	if err != nil {
		return "", err
	}
	return answer[0], nil
}

// Lease implements order.Store, by the server's clock.
func (s *Store) Lease(ctx context.Context, queue, owner string, ttl time.Duration) (previous string, held bool, err error) {
	answer, err := s.run(ctx, leaseScript, queue, owner, callnumber.Next(), span.Ceil(ttl, time.Millisecond).Milliseconds())
	if err != nil {
		return "", false, err
	}
	return answer[0], answer[1] == done, nil
}

// Load implements order.Store. It reads about 1,000 records at a time, so Redis goes on serving others.
func (s *Store) Load(ctx context.Context, queue string) (map[string][]byte, error) {
	records := map[string][]byte{}
	for cursor := "0"; ; {
		answer, err := s.run(ctx, loadScript, queue, cursor)
		if err != nil {
			return nil, err
		}
		pairs, total := answer[:len(answer)-2], answer[len(answer)-1]
		for ; len(pairs) > 0; pairs = pairs[2:] {
			records[strings.TrimPrefix(pairs[0], recordPrefix)] = []byte(pairs[1])
		}
		if cursor = answer[len(answer)-2]; cursor != "0" {
			continue
		}
		if total != fmt.Sprint(len(records)) { // a cursor means nothing to another server
			return nil, fmt.Errorf("redisorder: read %d records of %s; Redis may have restarted or failed over meanwhile", len(records), total)
		}
		return records, nil
	}
}

// Save implements order.Store, in one round trip.
func (s *Store) Save(ctx context.Context, queue, owner string, records map[string][]byte) (bool, error) {
	var deleted, written []any
	for name, record := range records {
		if record == nil {
			deleted = append(deleted, recordPrefix+name)
		} else {
			written = append(written, recordPrefix+name, string(record)) // a copy, as the command may outlive this call
		}
	}
	answer, err := s.run(ctx, saveScript, queue, slices.Concat([]any{owner, callnumber.Next(), len(deleted)}, deleted, written)...)
	if err != nil {
		return false, err
	}
	if answer[0] == overtaken {
		return false, fmt.Errorf("redisorder: %w", callnumber.ErrOvertaken)
	}
	return answer[0] == done, nil
}

// run sends the script whole, so an empty script cache does not matter.
func (s *Store) run(ctx context.Context, script, queue string, args ...any) ([]string, error) {
	cmd := redis.NewStringSliceCmd(ctx, append([]any{"eval", script, 1, s.prefix + queue}, args...)...)
	cmd.SetFirstKeyPos(3) // a cluster routes by it
	if err := rediscall.Send(ctx, s.client, cmd); err != nil {
		return nil, fmt.Errorf("redisorder: %w", err)
	}
	return cmd.Val(), nil
}
