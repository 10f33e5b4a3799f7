package interop

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net/http"
	"net/url"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/prometheus/model/exemplar"
	"github.com/prometheus/prometheus/model/histogram"
	"github.com/prometheus/prometheus/model/labels"
	"github.com/prometheus/prometheus/model/textparse"
)

const (
	knownCalls = 300
	// The ratio of a bucket's bounds at schema 3.
	bucketRatio = 1.0905077326652577

	acceptProtobuf    = "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited;q=0.6," + acceptOpenMetrics
	acceptOpenMetrics = "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8;q=0.5," + acceptText
	acceptText        = "text/plain;version=0.0.4;q=0.2,*/*;q=0.1"
)

// The shop's own sorted timings of its calls. The probe's lie between the two.
type timings struct{ inside, outside []float64 }

func (e *exporter) makeKnownCalls(t *testing.T) (calls timings) {
	t.Helper()
	if up := e.metric(t, "pilotlight_probe_up", `probe="wait_for_disk"`); up != 1 {
		t.Fatal("the probe is down")
	}
	fmt.Fprintln(e.shop.stdin)
	eventually(t, "the calls", func() bool { return strings.Count(e.shop.output.String(), "\n") == knownCalls })
	for line := range strings.Lines(e.shop.output.String()) {
		var inside, outside float64
		_, err := fmt.Sscan(line, &inside, &outside)
		check(t, err)
		calls.inside, calls.outside = append(calls.inside, inside), append(calls.outside, outside)
	}
	slices.Sort(calls.inside)
	slices.Sort(calls.outside)
	return calls
}

// `bounds` has, for each call from the shortest up, the upper bound of its bucket. The slack is for
// the kernel's clocks, of which the probe and the shop may read different ones.
func (calls timings) assertUpperBounds(t *testing.T, bounds []float64) {
	t.Helper()
	if len(bounds) != knownCalls {
		t.Fatalf("%d calls in the buckets", len(bounds))
	}
	for rank, bound := range bounds {
		if bound < calls.inside[rank]*0.995 || bound/bucketRatio > calls.outside[rank]*1.005 {
			t.Fatalf("call %d took %v to %v s, but is in the bucket up to %v", rank, calls.inside[rank], calls.outside[rank], bound)
		}
	}
}

// What the current Prometheus makes of one scrape.
type scrape struct {
	contentType string
	numbers     map[string]float64
	natives     map[string]*histogram.Histogram
	exemplars   map[string][]exemplar.Exemplar
}

func (e *exporter) scrape(t *testing.T, accept string) scrape {
	t.Helper()
	got := e.get(t, "/metrics", "Accept", accept)
	parsed := scrape{got.header.Get("Content-Type"), map[string]float64{}, map[string]*histogram.Histogram{}, map[string][]exemplar.Exemplar{}}
	parser, err := textparse.New(got.body, parsed.contentType, nil, textparse.ParserOptions{KeepClassicOnClassicAndNativeHistograms: true})
	check(t, err)
	for {
		entry, err := parser.Next()
		if errors.Is(err, io.EOF) {
			return parsed
		}
		check(t, err)
		if entry != textparse.EntrySeries && entry != textparse.EntryHistogram {
			continue
		}
		var series labels.Labels
		parser.Labels(&series)
		if entry == textparse.EntrySeries {
			_, _, parsed.numbers[series.String()] = parser.Series()
		} else {
			_, _, native, _ := parser.Histogram()
			check(t, native.Validate())
			parsed.natives[series.String()] = native.Copy()
		}
		for one := (exemplar.Exemplar{}); parser.Exemplar(&one); one = (exemplar.Exemplar{}) {
			parsed.exemplars[series.Get("probe")] = append(parsed.exemplars[series.Get("probe")], one)
		}
	}
}

func TestTheCurrentPrometheusParserReadsEveryFormatAlike(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig(), mode: "calls"})
	const series = `{__name__="pilotlight_probe_duration_seconds", probe="wait_for_disk"}`
	if empty := e.scrape(t, acceptProtobuf).natives[series]; empty == nil || empty.Count != 0 {
		t.Errorf("before any call: %v", empty)
	}
	calls := e.makeKnownCalls(t)
	eventually(t, "an exemplar", func() bool { return len(e.scrape(t, acceptProtobuf).exemplars["wait_for_disk"]) > 0 })

	protobuf := e.scrape(t, acceptProtobuf)
	var bounds []float64
	for buckets := protobuf.natives[series].PositiveBucketIterator(); buckets.Next(); {
		bounds = append(bounds, slices.Repeat([]float64{buckets.At().Upper}, int(buckets.At().Count))...)
	}
	calls.assertUpperBounds(t, bounds)

	ofProbe := func(parsed scrape) map[string]float64 {
		maps.DeleteFunc(parsed.numbers, func(series string, _ float64) bool {
			return !strings.Contains(series, `probe="wait_for_disk"`)
		})
		return parsed.numbers
	}
	want := ofProbe(protobuf)
	if want[`{__name__="pilotlight_probe_duration_seconds_bucket", le="+Inf", probe="wait_for_disk"}`] != knownCalls || len(want) < 30 {
		t.Errorf("classic series: %v", want)
	}
	for accept, contentType := range map[string]string{acceptOpenMetrics: "application/openmetrics-text", acceptText: "text/plain"} {
		if parsed := e.scrape(t, accept); !strings.HasPrefix(parsed.contentType, contentType) || !maps.Equal(ofProbe(parsed), want) {
			t.Errorf("%s:\n%v\nwant\n%v", parsed.contentType, parsed.numbers, want)
		}
	}

	for _, accept := range []string{acceptProtobuf, acceptOpenMetrics} {
		call := e.scrape(t, accept).exemplars["wait_for_disk"][0]
		if !call.HasTs || call.Value < 0.002 {
			t.Fatalf("exemplar %+v", call)
		}
		// As the Probes dashboard's link does.
		path := fmt.Sprintf("slow?probe=wait_for_disk&from=%d&until=%d", call.Ts/1000-1, call.Ts/1000+2)
		eventually(t, "the exemplar's stack", func() bool {
			return pprofStacks(e.pprof(t, path), nil).total("main") >= int64(call.Value*0.99e9)
		})
	}
}

// Debian's Prometheus, scraping one exporter every second.
type prometheus struct{ url string }

func startPrometheus(t *testing.T, addresses []string, flags ...string) prometheus {
	t.Helper()
	config := writeFile(t, "prometheus.yml", fmt.Sprintf(`
global: {scrape_interval: 1s}
scrape_configs: [{job_name: pilotlight, static_configs: [{targets: ["%s"]}]}]
`, strings.Join(addresses, `", "`)))
	address := freeAddress()
	spawn(t, exec.Command("prometheus", append(flags, "--config.file="+config, "--storage.tsdb.path="+t.TempDir(), "--web.listen-address="+address)...))
	p := prometheus{"http://" + address}
	eventually(t, "Prometheus", func() bool {
		response, err := http.Get(p.url + "/-/ready")
		return err == nil && response.Body.Close() == nil && response.StatusCode == 200
	})
	return p
}

func (p prometheus) api(t *testing.T, path, query string, data any) {
	t.Helper()
	response, err := http.Get(p.url + "/api/v1/" + path + "?query=" + url.QueryEscape(query))
	check(t, err)
	defer response.Body.Close()
	envelope := struct {
		Error string
		Data  any
	}{Data: data}
	check(t, json.NewDecoder(response.Body).Decode(&envelope))
	if envelope.Error != "" {
		t.Fatalf("%s: %s", query, envelope.Error)
	}
}

// The first value of an instant query that is a number, or a native histogram's count, once there is one.
func (p prometheus) waitFor(t *testing.T, query string) (value float64) {
	t.Helper()
	eventually(t, "an answer to "+query, func() bool {
		var data struct {
			Result []struct{ Value, Histogram []any }
		}
		p.api(t, "query", query, &data)
		for _, series := range data.Result {
			if series.Histogram != nil {
				series.Value = []any{nil, series.Histogram[1].(map[string]any)["count"]}
			}
			if value, _ = strconv.ParseFloat(series.Value[1].(string), 64); !math.IsNaN(value) {
				return true
			}
		}
		return false
	})
	return value
}

func TestDebiansPrometheusFindsTheQuantilesOfNativeHistograms(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig(), mode: "calls"})
	p := startPrometheus(t, []string{e.address}, "--enable-feature=native-histograms,exemplar-storage")
	calls := e.makeKnownCalls(t)
	const series = `pilotlight_probe_duration_seconds{probe="wait_for_disk"}`
	p.waitFor(t, fmt.Sprintf("histogram_count(%s) == %d", series, knownCalls))
	for _, rank := range []int{30, 150, 255, 285} {
		got := p.waitFor(t, fmt.Sprintf("histogram_quantile(%v, %s)", (float64(rank)+0.5)/knownCalls, series))
		if got < calls.inside[rank]/bucketRatio*0.995 || got > calls.outside[rank]*bucketRatio*1.005 {
			t.Errorf("call %d took %v to %v s, but the quantile is %v", rank, calls.inside[rank], calls.outside[rank], got)
		}
	}
	eventually(t, "a stored exemplar", func() bool {
		var data []any
		p.api(t, "query_exemplars", series, &data)
		return len(data) > 0
	})
}
