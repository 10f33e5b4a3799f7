package interop

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
)

func (e *exporter) waitForBacklog(t *testing.T, windows float64) {
	t.Helper()
	failures := e.metric(t, "pilotlight_sink_failures_total", `sink="pyroscope"`)
	eventually(t, "a backlog", func() bool {
		return e.metric(t, "pilotlight_sink_behind_windows", `sink="pyroscope"`) >= windows &&
			e.metric(t, "pilotlight_sink_failures_total", `sink="pyroscope"`) > failures
	})
}

func TestPyroscopeGetsEveryWindowOnceAfterBeingDownAndThrottling(t *testing.T) {
	t.Parallel()
	p := startPyroscope(t)
	p.down.Store(true)
	e := start(t, setup{config: usualConfig() + fmt.Sprintf(`
labels: {cluster: test}
export:
  pyroscope: {url: %q, timeout: 2m, tenant: team-a, basic_auth: {username: user, password_file: %q}}
`, p.url, writeFile(t, "password", "open sesame\n"))})
	e.waitForBacklog(t, 2)
	p.failure.Store(uint32(connect.CodeResourceExhausted))
	p.down.Store(false)
	e.waitForBacklog(t, 3)
	p.failure.Store(0)
	p.waitForWindowAfter(t, time.Now())

	for typeID := range routes {
		p.assertEqualsHistory(t, e, typeID, map[string]string{"cluster": "test"})
	}
	request := p.request.Load()
	if user, password, _ := request.BasicAuth(); user != "user" || password != "open sesame" || request.Header.Get("X-Scope-OrgID") != "team-a" {
		t.Errorf("headers %v", request.Header)
	}
	if last := e.metric(t, "pilotlight_sink_last_success_timestamp_seconds"); time.Since(time.Unix(int64(last), 0)) > patience {
		t.Errorf("last success at %v", last)
	}
}

func TestWindowsThatLeaveTheHistoryDuringAnOutageAreCounted(t *testing.T) {
	t.Parallel()
	p := startPyroscope(t)
	p.failure.Store(uint32(connect.CodeUnavailable))
	e := start(t, setup{config: usualConfig() + fmt.Sprintf("history: 2s\nexport: {pyroscope: {url: %q}}", p.url)})
	eventually(t, "evictions", func() bool {
		return e.metric(t, "pilotlight_lost_total", `source="pyroscope"`, `reason="evicted"`) >= 2
	})
	p.failure.Store(0)
	p.waitForWindowAfter(t, time.Now())
}

func TestAHangingBackEndHoldsUpNeitherAnotherSinkNorScrapesNorTheExit(t *testing.T) {
	t.Parallel()
	// The kernel completes its connections, and nobody reads them.
	hanging, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer hanging.Close()
	p := startPyroscope(t)
	e := start(t, setup{config: usualConfig() + fmt.Sprintf(`
export:
  flush_timeout: 1s
  otlp: {endpoint: "http://%s", protocol: grpc, timeout: 1h, metrics_interval: 1s}
  pyroscope: {url: %q, timeout: 2m}
`, hanging.Addr(), p.url)})
	eventually(t, "a backlog", func() bool { return e.metric(t, "pilotlight_sink_behind_windows", `sink="otlp_profiles"`) >= 2 })
	p.waitForWindowAfter(t, time.Now())
	p.assertEqualsHistory(t, e, cpuType, nil)
	e.terminate(t)
	if !strings.Contains(e.output.String(), "sink otlp_profiles: stopping with") {
		t.Error("the log does not mention the undelivered windows")
	}
}

func TestARequestThatIsNeverAnsweredTimesOut(t *testing.T) {
	t.Parallel()
	hanging, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer hanging.Close()
	e := start(t, setup{config: usualConfig() + fmt.Sprintf("export: {pyroscope: {url: 'http://%s', timeout: 200ms}}", hanging.Addr())})
	eventually(t, "two failures", func() bool { return e.metric(t, "pilotlight_sink_failures_total") >= 2 })
	if status := string(e.get(t, "/status").body); !strings.Contains(status, "no answer within 200ms") {
		t.Error(status)
	}
}

func TestTLSBringsHTTP2UnlessThatWouldLoseAHostHeader(t *testing.T) {
	t.Parallel()
	for headers, want := range map[string]string{"{}": "HTTP/2.0 127.0.0.1:", "{Host: profiles.example}": "HTTP/1.1 profiles.example"} {
		p, server := newPyroscope(t)
		more := startWithTLS(t, server) + ", headers: " + headers
		start(t, setup{config: usualConfig() + fmt.Sprintf(pushProtocols["connect"].config, server.URL, more)})
		p.waitForWindowAfter(t, time.Time{})
		if request := p.request.Load(); !strings.HasPrefix(request.Proto+" "+request.Host, want) {
			t.Errorf("with %s: %s %s", headers, request.Proto, request.Host)
		}
	}
}
