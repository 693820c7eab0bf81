package integration

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"github.com/millpond-go/millpond"
	"github.com/millpond-go/millpond/internal/test/testpond"
	"github.com/millpond-go/millpond/middleware/brake"
	"github.com/millpond-go/millpond/middleware/dedup"
	"github.com/millpond-go/millpond/middleware/delivery"
	"github.com/millpond-go/millpond/middleware/poison"
	"github.com/millpond-go/millpond/middleware/retry"
)

func ExampleConfig_LoadPolicies() {
	store, data := dedup.NewMemoryStore(0), []byte("default:\n  retry: {backoff: [1s, 5m]}")

	config := millpond.Config{Default: millpond.Policy{Dedup: dedup.Config{Store: store}}}
	if err := config.LoadPolicies(data); err != nil {
		log.Fatal(err)
	}
	fmt.Println(config.Default.Retry.Backoff)
	// Output: 1s,5m
}

func loadDefault(data []byte, into any) error {
	config := millpond.Config{Default: *into.(*millpond.Policy)}
	err := config.LoadPolicies(fmt.Appendf(nil, `{"default": %s}`, data))
	*into.(*millpond.Policy) = config.Default
	return err
}

// readPolicy reads text with the loader and the YAML library, and with encoding/json if it is JSON.
func readPolicy(t *testing.T, text string) millpond.Policy {
	t.Helper()
	var loaded, fromYAML, fromJSON millpond.Policy
	require.NoError(t, loadDefault([]byte(text), &loaded), text)
	require.NoError(t, yaml.Unmarshal([]byte(text), &fromYAML), text)
	require.Equal(t, loaded, fromYAML, text)
	if json.Valid([]byte(text)) {
		require.NoError(t, json.Unmarshal([]byte(text), &fromJSON), text)
		require.Equal(t, loaded, fromJSON, text)
	}
	return loaded
}

func TestEveryWayToSayOffSwitchesEveryFieldOff(t *testing.T) {
	for _, off := range []string{`0`, `"0"`, `off`, `"Off"`, `none`, `" NONE "`, `never`, `"never"`, `false`, `no`} {
		read := func(text string) millpond.Policy { return readPolicy(t, strings.ReplaceAll(text, "OFF", off)) }
		for _, policy := range []millpond.Policy{
			read(`{"retry": {"backoff": OFF, "rules": OFF, "immediate": OFF}, "dedup": {"store": OFF}, "brake": {"failures": OFF}}`),
			read(`{"retry": {"backoff": [], "rules": [], "immediate": 0.0}, "dedup": {"inbox": OFF}, "brake": OFF}`),
			read(`{"retry": OFF, "dedup": OFF, "brake": OFF}`),
		} {
			assert.Equal(t, []any{"never", retry.NoRules, retry.NoImmediate, dedup.None, brake.Never},
				[]any{policy.Retry.Backoff.String(), policy.Retry.Rules, policy.Retry.Immediate, policy.Dedup.Store, policy.Brake.Failures}, off)
		}
		assert.Equal(t,
			millpond.Policy{Retry: retry.Config{Jitter: retry.NoJitter, MaxAge: retry.NoMaxAge}, Dedup: dedup.Config{MaxHold: dedup.NoMaxHold}},
			read(`{"retry": {"jitter": OFF, "maxage": OFF}, "dedup": {"maxhold": OFF}}`), off)
	}
	assert.Equal(t, retry.NoMaxAge, readPolicy(t, `{"retry": {"maxage": "0s"}}`).Retry.MaxAge)
	assert.Zero(t, readPolicy(t, `{"retry": {"backoff": null, "jitter": null, "maxage": "", "rules": null}, "dedup": {"store": null}, "brake": null}`))
}

func TestABackoffIsAListOrText(t *testing.T) {
	for _, backoff := range []string{`[1s, 5m]`, `["1s", "5 M"]`, `"1s,5m"`} {
		assert.Equal(t, "1s,5m", readPolicy(t, `{"retry": {"backoff": `+backoff+`}}`).Retry.Backoff.String())
	}
}

func TestAWrittenPolicyReadsBackWithWhatIsUnsetStillUnset(t *testing.T) {
	off := readPolicy(t, `{"retry": {"jitter": 0, "maxage": 0, "immediate": 0}, "dedup": {"maxhold": 0}, "brake": "off"}`)
	for _, policy := range []millpond.Policy{{}, off} {
		asYAML, err := yaml.Marshal(policy)
		require.NoError(t, err)
		asJSON, err := json.Marshal(policy)
		require.NoError(t, err)
		var fromYAML, fromJSON millpond.Policy
		require.NoError(t, yaml.Unmarshal(asYAML, &fromYAML))
		require.NoError(t, json.Unmarshal(asJSON, &fromJSON))
		assert.Equal(t, []any{policy, policy}, []any{fromYAML, fromJSON})
	}
}

func TestAFileCanNameEveryFieldOfAPolicy(t *testing.T) {
	for field := range reflect.TypeFor[millpond.Policy]().Fields() {
		assert.NoError(t, loadDefault([]byte("{"+field.Name+": null}"), &millpond.Policy{}))
	}
}

func TestTheManualsFileLoadsOverWhatCodeHasSet(t *testing.T) {
	page, err := os.ReadFile("../../../docs/policies.md")
	require.NoError(t, err)
	store := dedup.NewMemoryStore(0)
	inCode := map[string]millpond.Policy{"thumbnails": {Retry: retry.Config{Immediate: 2}}, "audit": {Skip: true}}
	config := millpond.Config{Default: millpond.Policy{Dedup: dedup.Config{Store: store}}, Handlers: inCode}
	require.NoError(t, config.LoadPolicies(regexp.MustCompile("(?s)```yaml\n(default:.*?)```").FindSubmatch(page)[1]))

	assert.Equal(t, "1s,5m", config.Default.Retry.Backoff.String())
	assert.Equal(t, 48*time.Hour, config.Default.Retry.MaxAge)
	assert.Equal(t, dedup.Config{Store: store, Window: 24 * time.Hour}, config.Default.Dedup)
	assert.Equal(t, map[string]millpond.Policy{"audit": {Skip: true}, "thumbnails": {
		Retry:  retry.Config{Immediate: 2, Jitter: retry.NoJitter},
		Dedup:  dedup.Config{Store: dedup.None},
		Poison: poison.Config{Action: poison.Discard},
	}}, config.Handlers)
	assert.Zero(t, inCode["thumbnails"].Poison, "the caller's map is not changed")
}

func TestAFileLoadsAsPeopleWriteIt(t *testing.T) {
	want := map[string]millpond.Policy{"Bill-ing": {Retry: retry.Config{MaxAge: time.Hour, Jitter: 0.2}}}
	for _, text := range []string{
		"\ufeff---\r\n# policies\r\nHandlers:\r\n  Bill-ing:\r\n    retry:\r\n      maxAge: 1h\r\n      jitter: 20%\r\n    skip: No\r\n---\r\n",
		"{\n\t\"handlers\": {\n\t\t\"Bill-ing\": {\"retry\": {\"max-age\": \"1h\", \"jitter\": \"0.2\"}}\n\t}\n}",
		"default: {retry: &base {MAX_AGE: 1h, jitter: 1}}\nhandlers: {Bill-ing: {retry: {<<: *base, jitter: .2}}}",
	} {
		var config millpond.Config
		require.NoError(t, config.LoadPolicies([]byte(text)), text)
		assert.Equal(t, want, config.Handlers, text)
	}
	assert.NoError(t, new(millpond.Config).LoadPolicies([]byte("# nothing yet\n")))
}

func TestABadFileIsRefusedWithItsLineAndChangesNothing(t *testing.T) {
	for text, want := range map[string]string{
		"default:\n  retry:\n    jiter: 0":                 `line 3: default.retry: unknown field "jiter"; the fields are backoff, rules, jitter, maxage, immediate`,
		"handlers:\n  a:\n    skip: true\n    retries: {}": `line 4: handlers.a: unknown field "retries"`,
		"{\n\"default\": {\"poison\": {\n\"acton\": 1}}}":  `line 3: default.poison: unknown field "acton"; the fields are action`,
		"default: {skip: true}\nretry: {}":                 `line 2: unknown field "retry"; the fields are default, handlers`,
		"default: {retry: {backoff: 1s, 5m}}":              `unknown field "5m"`,
		"default:\n  retry: {backoff: [1s, 5]}":            `line 2: default.retry.backoff: backoff "1s,5": step 2: "5" is not a delay`,
		"default: {retry: {backoff: {initial: 1s}}}":       `default.retry.backoff: a backoff is delays such as`,
		"default: {retry: {maxage: 30}}":                   `default.retry.maxage: "30" is not a delay`,
		"default: {retry: {immediate: 1.5}}":               `"1.5" is not a count`,
		"default: {retry: {jitter: [1]}}":                  `default.retry.jitter: this takes one value`,
		"default: {retry: {maxage: 1h,\n max_age: 2h}}":    `line 2: default.retry.max_age: this is also set on line 1`,
		"default: {dedup: {store: redis}}":                 `default.dedup.store: a store, an inbox or rules are set in code`,
		"default: {dedup: {window: 0}}":                    `default.dedup.window: this cannot be zero or off`,
		"default: {brake: on}":                             `default.brake: this takes fields: failures, probe, maxprobe`,
		"default: {skip: maybe}":                           `"maybe" is neither true nor false`,
		"handlers: [a]":                                    `line 1: handlers: this takes names`,
		"handlers:\n  a: {}\n  a: {}":                      `line 3: mapping key "a" already defined at line 2`,
		"default: &a {<<: *a}":                             `line 1: merge-key: cyclic merge alias`,
		"default: {}\n---\nhandlers: {}":                   `line 2: a second document`,
		"default:\n\tskip: true":                           `indented with plain spaces: yaml: line 2`,
		"\n":                                               `the file is empty`,
		strings.Repeat("#", 1<<20+1):                       `the limit is 1048576`,
	} {
		config := millpond.Config{Handlers: map[string]millpond.Policy{}}
		assert.ErrorContains(t, config.LoadPolicies([]byte(text)), want)
		assert.Equal(t, millpond.Config{Handlers: map[string]millpond.Policy{}}, config, want)
	}
}

func TestAHandlerDoesNotInheritWhatItsFileSwitchesOff(t *testing.T) {
	t.Parallel()
	config := millpond.Config{Default: millpond.Policy{Dedup: dedup.Config{Store: dedup.NewMemoryStore(0)}}}
	require.NoError(t, config.LoadPolicies([]byte(`
default: {retry: {backoff: [10ms], jitter: 10, immediate: 3}}
handlers: {handler: {retry: {jitter: 0, immediate: 0}, dedup: {store: none}}}`)))
	r, calls := testpond.New(t, config), make(chan struct{}, 100)
	r.Handle(1, func(msg *message.Message) error {
		if calls <- struct{}{}; string(msg.Payload) == "bad" {
			return errBoom
		}
		return nil
	})
	require.NoError(t, r.Publisher().Publish(r.Queue, message.NewMessage("twice", nil), message.NewMessage("twice", nil)))
	r.Send(r.Queue, "bad")
	r.Await(delivery.Parked, 1)
	assert.Len(t, r.Await(delivery.Handled, 2), 2)
	assert.Equal(t, 10*time.Millisecond, r.Await(delivery.Retried, 1)[0].Delay)
	assert.Len(t, calls, 4)
}
