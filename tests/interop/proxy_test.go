package interop

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// A name that only the proxy can resolve.
const farHost = "profiles.invalid"

// An HTTP proxy that wants a password, and passes everything for farHost to one server.
type proxy struct {
	url      string
	requests atomic.Int64
}

func startProxy(t *testing.T, behind string) *proxy {
	p := &proxy{}
	forward := &httputil.ReverseProxy{
		Rewrite: func(request *httputil.ProxyRequest) { request.Out.URL.Host = behind },
		// As tinyproxy answers.
		ErrorHandler: func(writer http.ResponseWriter, _ *http.Request, _ error) {
			writer.Header().Set("Content-Type", "text/html")
			writer.WriteHeader(http.StatusInternalServerError)
		},
	}
	server := httptest.NewServer(http.HandlerFunc(func(writer http.ResponseWriter, request *http.Request) {
		p.requests.Add(1)
		credentials := http.Request{Header: http.Header{"Authorization": request.Header["Proxy-Authorization"]}}
		if user, password, _ := credentials.BasicAuth(); user != "user" || password != "open@sesame" {
			writer.WriteHeader(http.StatusProxyAuthRequired)
		} else if request.URL.Hostname() != farHost {
			writer.WriteHeader(http.StatusForbidden)
		} else if request.Method == http.MethodConnect {
			tunnel(writer, behind)
		} else {
			forward.ServeHTTP(writer, request)
		}
	}))
	t.Cleanup(server.Close)
	p.url = strings.Replace(server.URL, "//", "//user:open%40sesame@", 1)
	return p
}

func tunnel(writer http.ResponseWriter, address string) {
	server, err := net.Dial("tcp", address)
	if err != nil {
		panic(err)
	}
	defer server.Close()
	client, _, err := http.NewResponseController(writer).Hijack()
	if err != nil {
		panic(err)
	}
	defer client.Close()
	io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
	go io.Copy(client, server)
	io.Copy(server, client)
}

func TestPushesGoThroughTheProxyOfTheirScheme(t *testing.T) {
	t.Parallel()
	for name, protocol := range pushProtocols {
		for scheme, variable := range map[string]string{"https": "HTTPS_PROXY", "http": "http_proxy"} {
			t.Run(name+" over "+scheme, func(t *testing.T) {
				t.Parallel()
				p, server := newPyroscope(t)
				trust := ""
				if scheme == "https" {
					trust = startWithTLS(t, server)
				} else {
					server.Start()
				}
				e := start(t, setup{
					config:      usualConfig() + fmt.Sprintf(protocol.config, scheme+"://"+farHost, trust),
					environment: []string{variable + "=" + startProxy(t, server.Listener.Addr().String()).url, "NO_PROXY=.svc"},
				})
				p.waitForWindowAfter(t, time.Time{})
				p.assertEqualsHistory(t, e, cpuType, nil)
				if header := p.request.Load().Header; header.Get("Proxy-Authorization") != "" {
					t.Errorf("the back end got the proxy's password: %v", header)
				}
			})
		}
	}
}

func TestAProxysOwnErrorDuringAnOutageLosesNoWindow(t *testing.T) {
	t.Parallel()
	p := startPyroscope(t)
	p.down.Store(true)
	e := start(t, setup{
		config:      usualConfig() + fmt.Sprintf(pushProtocols["http"].config, "http://"+farHost, "metrics: false"),
		environment: []string{"HTTP_PROXY=" + startProxy(t, strings.TrimPrefix(p.url, "http://")).url},
	})
	eventually(t, "the error", func() bool {
		return strings.Contains(e.output.String(), "500 Internal Server Error, through the proxy")
	})
	p.down.Store(false)
	p.assertNothingIsLost(t, e, `"otlp_profiles"`)
}

func TestLoopbackIsNeverProxied(t *testing.T) {
	t.Parallel()
	p := startPyroscope(t)
	through := startProxy(t, "")
	start(t, setup{
		config:      usualConfig() + fmt.Sprintf(pushProtocols["connect"].config, p.url, ""),
		environment: []string{"HTTP_PROXY=" + through.url, "HTTPS_PROXY=" + through.url},
	})
	p.waitForWindowAfter(t, time.Time{})
	if count := through.requests.Load(); count > 0 {
		t.Errorf("the proxy got %d requests", count)
	}
}

func TestAProxysRefusalIsShownWithoutThePassword(t *testing.T) {
	t.Parallel()
	e := start(t, setup{
		config:      usualConfig() + fmt.Sprintf(pushProtocols["connect"].config, "https://"+farHost, ""),
		environment: []string{"HTTPS_PROXY=" + strings.Replace(startProxy(t, "").url, "open", "shut", 1)},
	})
	eventually(t, "the error", func() bool { return strings.Contains(e.output.String(), "proxy authorization required") })
	if shown := string(e.get(t, "/status").body) + e.output.String(); strings.Contains(shown, "sesame") {
		t.Error(shown)
	}
}
