package interop

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/collector/pdata/pmetric"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

func forEachTransport(t *testing.T, test func(t *testing.T, transport string)) {
	for transport := range protocols {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			test(t, transport)
		})
	}
}

// The long timeout keeps a busy machine from causing a repeat.
func otlpConfig(c *collector, transport, more string) string {
	return fmt.Sprintf("export: {otlp: {endpoint: 'http://%s', protocol: %s, timeout: 2m, %s}}\n",
		c.address, protocols[transport], more)
}

func TestTheCollectorGetsEveryWindowOnceThroughAnOutage(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		c := startCollector(t, transport, nil)
		e := start(t, setup{config: usualConfig() + "labels: {cluster: test}\n" + otlpConfig(c, transport, "")})
		c.waitForWindowAfter(t, time.Time{})

		c.failWith(errors.New("the queue is full"))
		eventually(t, "a backlog", func() bool {
			return e.metric(t, "pilotlight_sink_behind_windows", `sink="otlp_profiles"`) >= 4 && len(c.refused()) >= 2
		})
		c.failWith(nil)
		c.waitForWindowAfter(t, time.Now())

		for typeID := range routes {
			c.assertEqualsHistory(t, e, typeID, map[string]string{"cluster": "test"})
		}
		if lost := e.metric(t, "pilotlight_lost_total", `source="otlp_profiles"`); lost != 0 {
			t.Errorf("%v windows counted as lost", lost)
		}
	})
}

func TestTheCollectorGetsCountersGaugesAndExponentialHistograms(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		c := startCollector(t, transport, nil)
		config := otlpConfig(c, transport, "profiles: false, metrics_interval: 1s, compression: none")
		e := start(t, setup{config: usualConfig() + "labels: {cluster: test}\n" + config, mode: "calls"})
		calls := e.makeKnownCalls(t)
		// The push at the stop holds every call.
		sum := e.metric(t, "pilotlight_probe_duration_seconds_sum", `probe="wait_for_disk"`)
		eventually(t, "a push", func() bool { found, _ := c.newestMetrics(); return len(found) > 0 })
		if used := e.metric(t, "process_resident_memory_bytes"); used > e.metric(t, "pilotlight_memory_limit_bytes") {
			t.Errorf("%v bytes are resident after a push", used)
		}
		e.terminate(t)

		metrics, resource := c.newestMetrics()
		if resource["cluster"] != "test" || resource["service.name"] != "pilotlight" || resource["service.instance.id"] != "test-node" {
			t.Errorf("resource %v", resource)
		}
		if value := metrics["pilotlight_build_info"].Gauge().DataPoints().At(0).DoubleValue(); value != 1 {
			t.Errorf("pilotlight_build_info is %v", value)
		}
		counter := metrics["pilotlight_probe_calls_total"].Sum()
		if !counter.IsMonotonic() || counter.AggregationTemporality() != pmetric.AggregationTemporalityCumulative {
			t.Error("the counter is not a cumulative, monotonic sum")
		}
		counted := map[any]float64{}
		for _, point := range counter.DataPoints().All() {
			counted[point.Attributes().AsRaw()["probe"]] = point.DoubleValue()
		}
		if counted["wait_for_disk"] != knownCalls {
			t.Errorf("calls: %v", counted)
		}

		var bounds []float64
		for _, point := range metrics["pilotlight_probe_duration_seconds"].ExponentialHistogram().DataPoints().All() {
			if point.Attributes().AsRaw()["probe"] != "wait_for_disk" {
				continue
			}
			if point.Count() != knownCalls || point.Sum() != sum || point.Exemplars().Len() == 0 {
				t.Errorf("count %d, sum %v of %v, %d exemplars", point.Count(), point.Sum(), sum, point.Exemplars().Len())
			}
			for position, count := range point.Positive().BucketCounts().All() {
				index := int(point.Positive().Offset()) + position
				for range count {
					bounds = append(bounds, math.Exp2(math.Ldexp(float64(index+1), -int(point.Scale()))))
				}
			}
		}
		calls.assertUpperBounds(t, bounds)
	})
}

func TestTheStandardVariablesAloneSetUpMutualTLSAndHeaders(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		files := newCertificates(t)
		c := startCollector(t, transport, map[string]any{"tls": map[string]any{
			"cert_file": files.certificate, "key_file": files.key, "client_ca_file": files.authority}})
		start(t, setup{config: usualConfig(), environment: []string{
			"OTEL_EXPORTER_OTLP_ENDPOINT=https://" + strings.Replace(c.address, "127.0.0.1", "localhost", 1),
			"OTEL_EXPORTER_OTLP_PROTOCOL=" + protocols[transport],
			"OTEL_EXPORTER_OTLP_CERTIFICATE=" + files.authority,
			"OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE=" + files.certificate,
			"OTEL_EXPORTER_OTLP_CLIENT_KEY=" + files.key,
			"OTEL_EXPORTER_OTLP_HEADERS=x-key=a%20b+c==,x-other=1",
			"OTEL_METRIC_EXPORT_INTERVAL=500",
			"OTEL_RESOURCE_ATTRIBUTES=region=north",
			"OTEL_SERVICE_NAME=profiler",
		}})
		var resource map[string]any
		eventually(t, "both signals", func() bool {
			_, resource = c.newestMetrics()
			return resource != nil && len(c.ofType(cpuType)) > 0
		})
		if resource["region"] != "north" || resource["service.name"] != "profiler" {
			t.Errorf("resource %v", resource)
		}
		if got := c.ofType(cpuType)[0].stacks; got.total("region:north") != got.total("") {
			t.Errorf("stacks without the attribute: %v", got)
		}
		if got := c.header("x-key"); got != "[a b+c==]" {
			t.Errorf("x-key: %s", got)
		}
	})
}

func TestAServerFromAnUnknownAuthorityGetsNothing(t *testing.T) {
	t.Parallel()
	files := newCertificates(t)
	c := startCollector(t, "http", map[string]any{"tls": map[string]any{"cert_file": files.certificate, "key_file": files.key}})
	config := fmt.Sprintf("export: {otlp: {endpoint: 'https://%s', tls: {ca_file: %q}}}", c.address, newCertificates(t).authority)
	e := start(t, setup{config: usualConfig() + config})
	eventually(t, "the error", func() bool { return strings.Contains(string(e.get(t, "/status").body), "invalid peer certificate") })
	if len(c.ofType(cpuType)) > 0 {
		t.Error("profiles were sent")
	}
}

func TestAThrottledSinkWaitsAsLongAsItIsTold(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		c := startCollector(t, transport, nil)
		throttled, err := status.New(codes.ResourceExhausted, "slow down").
			WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(3 * time.Second)})
		check(t, err)
		c.failWith(throttled.Err())
		e := start(t, setup{config: usualConfig() + otlpConfig(c, transport, "metrics: false")})
		eventually(t, "a second try", func() bool { return len(c.refused()) >= 2 })
		if tries := c.refused(); tries[1].Sub(tries[0]) < 3*time.Second {
			t.Errorf("tried again after %v", tries[1].Sub(tries[0]))
		}
		if lost := e.metric(t, "pilotlight_lost_total", `source="otlp_profiles"`); lost != 0 {
			t.Errorf("%v windows counted as lost", lost)
		}
	})
}

func TestRejectedWindowsAreCountedAndARotatedSecretIsUsedButNeverShown(t *testing.T) {
	t.Parallel()
	forEachTransport(t, func(t *testing.T, transport string) {
		c := startCollector(t, transport, nil)
		c.failWith(status.Error(codes.Unauthenticated, "token first-secret and key inline-secret are unknown"))
		token := writeFile(t, "token", "first-secret\n")
		more := fmt.Sprintf("metrics: false, bearer_token_file: %q, headers: {x-key: inline-secret}", token)
		e := start(t, setup{config: usualConfig() + otlpConfig(c, transport, more)})
		eventually(t, "two rejections", func() bool { return c.incompleteWindows() >= 2 })
		shown := string(e.get(t, "/status").body) + e.output.String()
		// In the log, as the error and as the last loss.
		if strings.Contains(shown, "-secret") || strings.Count(shown, "token <secret> and key <secret> are unknown") != 3 {
			t.Errorf("the status and the log:\n%s", shown)
		}

		c.failWith(nil)
		check(t, os.Rename(writeFile(t, "token", "second-secret"), token))
		eventually(t, "the new token", func() bool { return c.header("authorization") == "[Bearer second-secret]" })
		eventually(t, "a delivery", func() bool { return len(c.settled(cpuType)) > 0 })
		lost := e.metric(t, "pilotlight_lost_total", `source="otlp_profiles"`, `reason="rejected"`)
		if int(lost) != c.incompleteWindows() {
			t.Errorf("%v counted, %d rejected", lost, c.incompleteWindows())
		}
	})
}

func TestSIGTERMFlushesTheOpenWindow(t *testing.T) {
	t.Parallel()
	c := startCollector(t, "grpc", nil)
	config := strings.Replace(usualConfig(), "window: 1s", "window: 5m", 1) +
		fmt.Sprintf("export: {flush_timeout: 1m, otlp: {endpoint: 'http://%s', protocol: grpc}}", c.address)
	e := start(t, setup{config: config})
	var samples float64
	eventually(t, "samples", func() bool {
		samples = e.metric(t, "pilotlight_cpu_samples_total")
		return samples >= 50
	})
	e.terminate(t)
	var nanoseconds int64
	for _, one := range c.ofType(cpuType) {
		nanoseconds += one.stacks.total("")
	}
	if got := math.Round(float64(nanoseconds) * 199 / 1e9); got < samples {
		t.Errorf("%v samples arrived of at least %v", got, samples)
	}
}
