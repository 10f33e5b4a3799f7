package interop

import (
	"compress/gzip"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/google/pprof/profile"
	pushv1 "github.com/grafana/pyroscope/api/gen/proto/go/push/v1"
	"github.com/grafana/pyroscope/api/gen/proto/go/push/v1/pushv1connect"
	"go.opentelemetry.io/collector/pdata/pprofile/pprofileotlp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Takes pushes as a Pyroscope server does: three protocols on one port, and no metrics. The server's
// licence keeps it from being a dependency, so its rules and its errors are repeated here.
type pyroscope struct {
	inbox
	pprofileotlp.UnimplementedGRPCServer
	t   *testing.T
	url string
	// The latest request.
	request atomic.Pointer[http.Request]
	// The Connect code that requests fail with; 0 to take them.
	failure atomic.Uint32
	// While set, connections are dropped without an answer.
	down atomic.Bool
	// While set, it listens but cannot write.
	restarting atomic.Bool
	// While set, every third series is over the rate limit.
	limited atomic.Bool
	// The series that it has held against that limit.
	judged atomic.Int64
	// How often it has refused each series.
	refusals sync.Map
	// The first profile with each type, set of labels and millisecond.
	originals sync.Map
}

// The `export` section for each protocol, given the URL and more keys. The long timeout keeps a busy machine
// from causing a repeat.
var pushProtocols = map[string]struct{ sink, config string }{
	"connect": {"pyroscope", "export: {pyroscope: {url: %q, timeout: 2m, %s}}\n"},
	"http":    {"otlp_profiles", "export: {otlp: {endpoint: %q, timeout: 2m, %s}}\n"},
	"grpc":    {"otlp_profiles", "export: {otlp: {endpoint: %q, timeout: 2m, protocol: grpc, %s}}\n"},
}

func startPyroscope(t *testing.T) *pyroscope {
	p, server := newPyroscope(t)
	server.Start()
	p.url = server.URL
	return p
}

// Offers HTTP/2 and HTTP/1.1, and returns the key of a sink that trusts it.
func startWithTLS(t *testing.T, server *httptest.Server) string {
	files := newCertificates(t)
	pair, err := tls.LoadX509KeyPair(files.certificate, files.key)
	check(t, err)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{pair}, NextProtos: []string{"h2", "http/1.1"}}
	server.StartTLS()
	return fmt.Sprintf("tls: {ca_file: %q, server_name: localhost}", files.authority)
}

func newPyroscope(t *testing.T) (*pyroscope, *httptest.Server) {
	p, routes, overGRPC := &pyroscope{t: t}, http.NewServeMux(), grpc.NewServer()
	pprofileotlp.RegisterGRPCServer(overGRPC, p)
	routes.Handle(pushv1connect.NewPusherServiceHandler(p))
	routes.Handle("/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export", overGRPC)
	routes.HandleFunc("/v1development/profiles", p.exportOverHTTP)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(writer http.ResponseWriter, request *http.Request) {
		if p.down.Load() {
			panic(http.ErrAbortHandler)
		}
		p.request.Store(request.Clone(context.Background()))
		routes.ServeHTTP(writer, request)
	}))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetHTTP2(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(server.Close)
	return p, server
}

// Keeps the series that pass, and fails the request if any did not.
func (p *pyroscope) ingest(series []delivery) (failure error) {
	for _, one := range series {
		var err error
		switch code := connect.Code(p.failure.Load()); {
		case code != 0:
			err = connect.NewError(code, errors.New("not now"))
		case p.restarting.Load():
			err = connect.NewError(connect.CodeUnknown, status.Error(codes.Unavailable, "service is unavailable"))
		case p.limited.Load() && p.judged.Add(1)%3 == 0:
			err = connect.NewError(connect.CodeResourceExhausted, errors.New("push rate limit (4.0 MiB) exceeded while adding 9 KiB"))
		default:
			p.put([]delivery{p.withoutReplicas(one)})
			// It answers when it has written its next segment, so a sink has to send several requests at once.
			time.Sleep(100 * time.Millisecond)
			continue
		}
		count, _ := p.refusals.LoadOrStore(fmt.Sprint(one), new(atomic.Int64))
		count.(*atomic.Int64).Add(1)
		failure = err
	}
	return failure
}

func (p *pyroscope) mostRefusals() (most int64) {
	for _, count := range p.refusals.Range {
		most = max(most, count.(*atomic.Int64).Load())
	}
	return most
}

// The server drops all but one of the profiles with the same labels and time, but may count them all until it
// compacts. This does whichever is wrong: it drops what differs, and keeps what is a repeat.
func (p *pyroscope) withoutReplicas(one delivery) delivery {
	kept := one
	kept.stacks = maps.Clone(one.stacks)
	maps.DeleteFunc(kept.stacks, func(key string, _ int64) bool {
		_, labels, _ := strings.Cut(key, " map[")
		stored, _ := p.originals.LoadOrStore(fmt.Sprint(one.typeID, one.start.UnixMilli(), labels), one.stacks)
		_, isRepeat := stored.(stacks)[key]
		return !isRepeat
	})
	return kept
}

func (p *pyroscope) Push(_ context.Context, request *connect.Request[pushv1.PushRequest]) (*connect.Response[pushv1.PushResponse], error) {
	var taken []delivery
	for _, series := range request.Msg.Series {
		labels := map[string]string{}
		for _, pair := range series.Labels {
			labels[pair.Name] = pair.Value
		}
		parsed, err := profile.ParseUncompressed(series.Samples[0].RawProfile)
		if err != nil || parsed.CheckValid() != nil || labels["service_name"] == "" || labels["__delta__"] != "false" {
			p.t.Errorf("series %v: %v", labels, err)
			continue
		}
		values, period := parsed.SampleType[0], parsed.PeriodType
		typeID := strings.Join([]string{labels["__name__"], values.Type, values.Unit, period.Type, period.Unit}, ":")
		delete(labels, "__name__")
		delete(labels, "__delta__")
		start := time.Unix(0, parsed.TimeNanos)
		taken = append(taken, delivery{typeID, start, start.Add(time.Duration(parsed.DurationNanos)), pprofStacks(parsed, labels), nil})
	}
	return connect.NewResponse(&pushv1.PushResponse{}), p.ingest(taken)
}

func (p *pyroscope) Export(_ context.Context, request pprofileotlp.ExportRequest) (pprofileotlp.ExportResponse, error) {
	err := p.ingest(decodeAllOTLP(request.Profiles()))
	if _, hasStatus := status.FromError(err); !hasStatus {
		err = status.Error(codes.Code(connect.CodeOf(err)), err.Error())
	}
	return pprofileotlp.NewExportResponse(), err
}

func (p *pyroscope) exportOverHTTP(writer http.ResponseWriter, request *http.Request) {
	var body []byte
	export := pprofileotlp.NewExportRequest()
	plain, err := gzip.NewReader(request.Body)
	if err == nil {
		body, err = io.ReadAll(plain)
	}
	if err != nil || export.UnmarshalProto(body) != nil {
		http.Error(writer, "no gzipped request", http.StatusBadRequest)
	} else if err := p.ingest(decodeAllOTLP(export.Profiles())); connect.CodeOf(err) == connect.CodeResourceExhausted {
		http.Error(writer, err.Error(), http.StatusTooManyRequests)
	} else if err != nil {
		http.Error(writer, err.Error(), http.StatusInternalServerError)
	}
}
