package cause

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestACauseKeepsWhatTellsFailuresApart(t *testing.T) {
	for _, reason := range []string{
		"HTTP 401", "unexpected status 404.", "status_code=503", `{"status":429}`, "upstream returned 502", "charge: 503 Service Unavailable",
		"POST https://pay.example/charges: 500", "googleapi: Error 403: denied", "The remote server returned an error: (404) Not Found.",
		"duplicate key (SQLSTATE 23505)", "deadlock (SQLSTATE 40P01)", "Error 1062: Duplicate entry", "exit status 137", "ORA-00942: no table",
		"s3: access denied", "ec2: access denied", "operation error S3: PutObject", "x509: expired", "want int64", "oauth2: no token",
		"Amazon.S3.AmazonS3Exception: denied", "请求失败，状态码503", "接口返回404",
	} {
		assert.Equal(t, reason, Of(reason))
	}
}

func TestACauseLeavesOutIDsAndAmounts(t *testing.T) {
	for reason, want := range map[string]string{
		"order 404 not found":                               "order # not found",
		"order not found: 404":                              "order not found: #",
		"GET http://shop/orders/404: HTTP/1.1 503":          "GET http://shop/orders/#: HTTP/# 503",
		"dial 10.0.0.7:443: timeout after 500ms\nat line 1": "dial #:#: timeout after #",
		"no user42, ORD-17, cus_NffrFeUf9NV or josé@a.de.":  "no #, #, # or #.",
		"job deadbeef-ab3f-4c1d-9e2a-0123456789ab failed":   "job # failed",
		"unknown postal code 90210":                         "unknown postal code #",
		"error: 12 items are missing":                       "error: # items are missing",
		"lookup s3.eu-west-1.amazonaws.com":                 "lookup s3.#",
		"订单12345不存在":                                        "订单#不存在",
		"库存不足，仅剩３件":                                         "库存不足，仅剩#件",
		"注文A1234が見つかりません":                                   "注文#が見つかりません",
		"주문 123번을 찾을 수 없음":                                  "주문 #번을 찾을 수 없음",
		"bad \xff byte":                                     "bad \uFFFD byte",
	} {
		assert.Equal(t, want, Of(reason))
	}
	for _, unit := range []string{".", "a", "1 ", "订"} {
		assert.LessOrEqual(t, len(Of(strings.Repeat(unit, 100_000))), 2*maxLength)
	}
}

func BenchmarkCause(b *testing.B) {
	for b.Loop() {
		Of("charge order 1042 of cus_9fK2: POST https://10.0.0.7:443/v1/charges: 503 Service Unavailable after 1500ms")
	}
}
