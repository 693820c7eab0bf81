package main

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millpond-go/millpond/deadletter/pgtable"
	"github.com/millpond-go/millpond/internal/test/testenv"
)

// inBothPlaces runs a test on a work queue's DLQ and on a table.
func inBothPlaces(t *testing.T, test func(t *testing.T, sh shell, url, queue string)) {
	t.Parallel()
	for _, place := range []string{"DLQ", "table"} {
		t.Run(place, func(t *testing.T) {
			t.Parallel()
			queue := testenv.Name(t)
			sh, url := declared(t, queue)
			if place == "table" {
				database := testenv.PostgresURL(t)
				pool, err := pgxpool.New(t.Context(), database)
				require.NoError(t, err)
				defer pool.Close()
				table, err := pgtable.New(pool, pgtable.Config{})
				require.NoError(t, err)
				require.NoError(t, table.CreateTable(t.Context()))
				sh.flags = append(sh.flags, "--postgres-url", database)
			}
			test(t, sh, url, queue)
		})
	}
}

func gzipped(t *testing.T, text string) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write([]byte(text))
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return packed.Bytes()
}

func binaryBody(body []byte) string {
	return `"body":{"base64":"` + base64.StdEncoding.EncodeToString(body) + `"}`
}

func TestFiltersFindMessagesAsPeopleTypeThem(t *testing.T) {
	inBothPlaces(t, func(t *testing.T, sh shell, _, queue string) {
		ago := func(d time.Duration) string {
			return `"millpond-parked":"` + time.Now().Add(-d).Format(time.RFC3339) + `"`
		}
		sh.stdin = `{"version":1,"properties":{"message_id":"a","correlation_id":"Flow-1"},"body":"{\"name\":\"M\\u00fcller \\ud83d\\ude00\",\"url\":\"a\\/b\"}",` +
			`"headers":{"Tenant":"Acme","n":{"int32":"7"},"handler_poisoned":"Billing","reason_poisoned":"HTTP 503",` + ago(time.Hour) + `}}
{"version":1,"properties":{"message_id":"Pay-2"},` + binaryBody(gzipped(t, strings.Repeat("order ORD-1042 ", 20))) +
			`,"headers":{"_watermill_message_uuid":"b","correlation_id":"flow-1","tenant":"acme ltd","reason_poisoned":"HTTP 404",` + ago(100*time.Minute) + `}}
{"version":1,"properties":{"message_id":"c"},"body":""}`
		sh.expect(0, "dlq", "import", queue)
		for filter, want := range map[string]string{
			"--correlation-id| FLOW-1 ": "ab", "--correlation-id|flow": "", "--message-id|pay-2": "b", "--message-id|B": "b", " A |B": "ab",
			"--header|TENANT = acme": "a", "--header|tenant: Acme Ltd": "b", "--header|tenant": "ab", "--header|tenant|--header|n=7": "a",
			"--body-contains| MÜLLER 😀": "a", "--body-contains|a/b": "a", "--body-contains|ord-1042": "b",
			"--handler|billing ": "a", "--error| http 404 ": "b", "--since|90 minutes": "a", "--since|2 hours|--until|90 Minutes ago": "b",
		} {
			var found []string
			out := sh.expect(0, append([]string{"dlq", "list", queue, "--json"}, strings.Split(filter, "|")...)...)
			for _, match := range regexp.MustCompile(`"uuid":"(.)"`).FindAllStringSubmatch(out, -1) {
				found = append(found, match[1])
			}
			assert.Equal(t, want, strings.Join(slices.Sorted(slices.Values(found)), ""), filter)
		}
		for _, filter := range []string{"--error| ", "--body-contains|\t", "--header|tenant=", "--header|", "--header|n=1|--header|n=7", "--error|x|--error|http"} {
			sh.expect(exitUsage, append([]string{"dlq", "purge", queue, "--yes"}, strings.Split(filter, "|")...)...)
		}
		assert.Equal(t, "1 message purged.\n", sh.expect(0, "dlq", "purge", queue, "--header", "n", "--yes"))
	})
}
