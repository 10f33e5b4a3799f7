package interop

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/pprof/profile"
)

const querierPath = "/querier.v1.QuerierService/ProfileTypes"

func (e *exporter) dial(t *testing.T, text string) net.Conn {
	t.Helper()
	connection, err := net.Dial("tcp", e.address)
	check(t, err)
	t.Cleanup(func() { connection.Close() })
	check(t, connection.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(connection, text)
	check(t, err)
	return connection
}

// The listener is one of these. Binaries that are being read hold Unix sockets, which come and go.
func (e *exporter) tcpSockets(t *testing.T) (sockets int) {
	t.Helper()
	directory := fmt.Sprintf("/proc/%d/fd/", e.command.Process.Pid)
	entries, err := os.ReadDir(directory)
	check(t, err)
	for _, entry := range entries {
		protocol := make([]byte, 32)
		if _, err := syscall.Getxattr(directory+entry.Name(), "system.sockprotoname", protocol); err == nil && bytes.HasPrefix(protocol, []byte("TCP")) {
			sockets++
		}
	}
	return sockets
}

func (e *exporter) peakKiB(t *testing.T) (peak int) {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", e.command.Process.Pid))
	check(t, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &peak)
	check(t, err)
	return peak
}

func TestTLSAndCredentialsGuardEveryRouteButTheHealthChecks(t *testing.T) {
	t.Parallel()
	files, renewed, token := newCertificates(t), newCertificates(t), writeFile(t, "token", "token-secret\n")
	trusting := func(files certificates) *http.Client {
		return &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: files.pool}}}
	}
	e := start(t, setup{client: trusting(files), config: usualConfig() + fmt.Sprintf(`
server:
  tls: {cert_file: %q, key_file: %q}
  basic_auth: {username: admin, password: password-secret}
  bearer_token_file: %q
`, files.certificate, files.key, token)})
	basic := func(pair string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(pair)) }

	e.get(t, "/-/healthy")
	for _, route := range []string{"GET /", "GET /metrics", "GET /status", "GET /debug/pprof/profile?since=1m",
		"GET /page/api/flame?since=1m", "POST /-/reload", "POST " + querierPath} {
		method, path, _ := strings.Cut(route, " ")
		for authorization, status := range map[string]int{
			"": 401, "Bearer": 401, "Bearer token-secre": 401, "Basic token-secret": 401, basic("admin:"): 401,
			basic("admin:password-secret"): 200, "bearer token-secret": 200,
		} {
			got := e.request(t, method, path, nil, "Authorization", authorization, "Content-Type", "application/proto")
			if got.status != status || (status == 401) != (got.header.Get("WWW-Authenticate") != "") {
				t.Errorf("%s with %q: %d %s", route, authorization, got.status, got.body)
			}
			if bytes.Contains(got.body, []byte("-secret")) {
				t.Errorf("%s shows a secret", route)
			}
		}
	}
	if strings.Contains(e.output.String(), "-secret") {
		t.Error("the log shows a secret")
	}

	check(t, os.Rename(renewed.certificate, files.certificate))
	check(t, os.Rename(renewed.key, files.key))
	check(t, os.Remove(token))
	e.client = trusting(renewed)
	if got := e.request(t, "GET", "/metrics", nil, "Authorization", "Bearer "); got.status != 401 {
		t.Errorf("without the token's file: %d", got.status)
	}
}

func TestABadServerOrExportSectionStopsTheStartAndNamesTheCause(t *testing.T) {
	t.Parallel()
	for config, cause := range map[string]string{
		"server: {bearer_token_file: /no/such/token}":                       "cannot read /no/such/token",
		"server: {tls: {cert_file: /dev/null, key_file: /dev/null}}":        "holds no certificate",
		"server: {basic_auth: {username: a}}":                               "add password or password_file",
		"export: {pyroscope: {}}":                                           "has no url",
		"export: {otlp: {endpoint: 'localhost:4317'}}":                      "is not a URL",
		"export: {otlp: {endpoint: 'http://me:a-secret@localhost'}}":        "move them to basic_auth",
		"export: {otlp: {endpoint: 'http://localhost:99999'}}":              "bad host or port",
		"export: {otlp: {headers: {'a b': a-secret}}}":                      "one word",
		"export: {otlp: {bearer_token: a-secret, bearer_token_file: /tmp}}": "keep one",
	} {
		serve := spawn(t, serveCommand(t, config+"\ncpu: {enabled: false}", os.Getpid()))
		code, log := serve.exitCode(t), serve.output.String()
		if code == 0 || !strings.Contains(log, cause) || strings.Contains(log, "a-secret") {
			t.Errorf("%s: exit %d: %s", config, code, log)
		}
	}
}

func TestRequestsPastALimitGetAClearRefusal(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig() + "server: {max_requests: 2, max_request_size: 2KiB}"})
	var bomb bytes.Buffer
	compressor := gzip.NewWriter(&bomb)
	compressor.Write(make([]byte, 500_000))
	compressor.Close()
	for encoding, body := range map[string][]byte{"identity": make([]byte, 3000), "gzip": bomb.Bytes()} {
		got := e.request(t, "POST", querierPath, body, "Content-Type", "application/proto", "Content-Encoding", encoding)
		if got.status != 413 || !bytes.Contains(got.body, []byte("server.max_request_size")) {
			t.Errorf("%s: %d %s", encoding, got.status, got.body)
		}
	}
	for route, status := range map[string]int{"GET /-/reload": 405, "POST /metrics": 405, "GET /nothing": 404, "POST " + querierPath: 415} {
		if method, path, _ := strings.Cut(route, " "); e.request(t, method, path, nil).status != status {
			t.Errorf("%s is not a %d", route, status)
		}
	}

	var waiting []net.Conn
	eventually(t, "a refusal", func() bool {
		waiting = append(waiting, e.dial(t, "GET /debug/pprof/profile?seconds=300 HTTP/1.1\r\nHost: a\r\n\r\n"))
		got := e.request(t, "GET", "/windows", nil)
		return got.status == 429 && got.header.Get("Retry-After") != "" && bytes.Contains(got.body, []byte("server.max_requests"))
	})
	e.get(t, "/-/healthy")
	e.get(t, "/metrics")
	for _, connection := range waiting {
		connection.Close()
	}
	eventually(t, "the room of those that hung up", func() bool { return e.request(t, "GET", "/windows", nil).status == 200 })
}

func TestClientsThatStallAreDisconnected(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig() + "server: {timeout: 3s}"})
	silent := []net.Conn{e.dial(t, ""), e.dial(t, "GET /metrics HTTP/1.1\r\nHo")}
	halfBody := e.dial(t, "POST "+querierPath+" HTTP/1.1\r\nHost: a\r\nContent-Type: application/proto\r\nContent-Length: 9\r\n\r\n1")
	// Asks for more than the sockets' buffers hold, and reads none of it.
	e.dial(t, strings.Repeat("GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n", 1000))

	response, err := http.ReadResponse(bufio.NewReader(halfBody), nil)
	check(t, err)
	if response.StatusCode != 408 {
		t.Errorf("half a body: %s", response.Status)
	}
	for _, connection := range silent {
		if _, err := connection.Read(make([]byte, 1)); err != io.EOF {
			t.Error(err)
		}
	}
	eventually(t, "all sockets but the listener to be closed", func() bool { return e.tcpSockets(t) == 1 })
}

func TestHundredsOfSilentConnectionsDoNotKeepAScrapeOut(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig() + "server: {timeout: 1h}"})
	for range 600 {
		e.dial(t, "GET /met")
	}
	e.get(t, "/metrics")
	if open := e.tcpSockets(t); open > 350 {
		t.Errorf("%d sockets are open", open)
	}
}

// Not parallel: it takes both cores, and would starve the others.
func TestTwoHundredScrapesAndProfilesAtOnceAreAllAnsweredInBoundedMemory(t *testing.T) {
	patient := &http.Client{Timeout: 5 * patience, Transport: &http.Transport{DisableKeepAlives: true}}
	config := strings.NewReplacer("frequency: 199", "frequency: 997", "512MiB", "128MiB").Replace(usualConfig())
	e := start(t, setup{config: config + "server: {timeout: 1h}", mode: "tree", client: patient})
	eventually(t, "a large history", func() bool { return len(e.pprof(t, "profile?since=1h").Sample) > 1500 })
	check(t, e.shop.command.Process.Kill())
	<-e.shop.exited
	e.pprof(t, "profile?seconds=2")
	want := pprofStacks(e.pprof(t, "profile?since=1h"), nil).total("")

	// This sets the peak to the present size.
	check(t, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", e.command.Process.Pid), []byte("5"), 0))
	calm := e.peakKiB(t)

	var clients sync.WaitGroup
	for client := range 200 {
		path := []string{"/metrics", "/debug/pprof/profile?since=1h", "/metrics", "/debug/pprof/profile?since=1h&format=folded"}[client%4]
		if client%25 == 0 {
			path = "/debug/pprof/profile?seconds=1"
		}
		if client%5 == 0 {
			e.dial(t, "GET "+path+" HTTP/1.1\r\nHost: a\r\n\r\n").Close()
		}
		clients.Go(func() {
			got, err := e.try("GET", path, nil)
			if err != nil || got.status != 200 {
				t.Errorf("%s: %d %.200s %v", path, got.status, got.body, err)
			} else if strings.HasSuffix(path, "1h") {
				if parsed, err := profile.ParseData(got.body); err != nil || pprofStacks(parsed, nil).total("") < want {
					t.Errorf("an incomplete profile: %v", err)
				}
			}
		})
	}
	clients.Wait()

	growth := e.peakKiB(t) - calm
	t.Logf("the resident size grew by %d KiB", growth)
	if growth > 20<<10 {
		t.Error("which is too much")
	}
	eventually(t, "all sockets but the listener to be closed", func() bool { return e.tcpSockets(t) == 1 })
}
