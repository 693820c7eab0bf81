package console

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; " +
	"connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// guard keeps other web sites from reading or using the console through a visitor's browser.
func guard(next http.Handler, hosts []string) http.Handler {
	next = http.NewCrossOriginProtection().Handler(next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentPolicy)
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		header.Set("Referrer-Policy", "same-origin")
		header.Set("Cache-Control", "no-store")
		if host := hostName(r.Host); !knownHost(host, hosts) {
			http.Error(w, fmt.Sprintf("This console does not answer to the name %[1]q, as a guard against DNS rebinding.\n"+
				"If the name is yours, add Hosts: []string{%[1]q} to console.Config, or pass --host %[1]s to millpond ui.", host), http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// knownHost lets any IP address in: rebinding needs a name whose DNS someone else controls.
func knownHost(host string, hosts []string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil || host == "localhost" || slices.ContainsFunc(hosts, func(known string) bool { return hostName(known) == host })
}

func hostName(hostPort string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: hostPort}).Hostname()), ".")
}

func checkHosts(hosts []string) error {
	for i, host := range hosts {
		if host == "" || strings.ContainsAny(host, "/*@, ") {
			return fmt.Errorf("entry %d of Hosts is not a host name; give one name with no scheme, path or wildcard, as in ops.example.com", i+1)
		}
	}
	return nil
}
