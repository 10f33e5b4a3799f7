package interop

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/google/pprof/profile"
	googlev1 "github.com/grafana/pyroscope/api/gen/proto/go/google/v1"
	querierv1 "github.com/grafana/pyroscope/api/gen/proto/go/querier/v1"
	typesv1 "github.com/grafana/pyroscope/api/gen/proto/go/types/v1"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// A call as Profiles Drilldown makes it from the browser. The answer must be strictly of the schema.
func (e *exporter) callInJSON(t *testing.T, method, body string, response proto.Message) []byte {
	t.Helper()
	got := e.request(t, "POST", "/querier.v1.QuerierService/"+method, []byte(body),
		"Content-Type", "application/json", "Accept", "application/json; allow-utf8-labelnames=true")
	if got.status != 200 || got.header.Get("Content-Type") != "application/json" {
		t.Fatalf("%s: %d %s", method, got.status, got.body)
	}
	check(t, protojson.Unmarshal(got.body, response))
	return got.body
}

// The stacks that begin with these functions, without labels.
func stacksUnder(parsed *profile.Profile, callSite ...string) stacks {
	found := stacks{}
	for _, sample := range parsed.Sample {
		names := functionNames(sample)
		fromRoot := slices.Clone(names)
		slices.Reverse(fromRoot)
		if len(names) >= len(callSite) && slices.Equal(fromRoot[:len(callSite)], callSite) {
			found.add(names, nil, sample.Value[len(sample.Value)-1])
		}
	}
	return found
}

func (s stacks) assertEquals(t *testing.T, want stacks) {
	t.Helper()
	if len(want) == 0 || !maps.Equal(s, want) {
		t.Errorf("got %v\nwant %v", s, want)
	}
}

func graphStacks(t *testing.T, graph *querierv1.FlameGraph) stacks {
	t.Helper()
	found := stacks{}
	var path []string
	for _, box := range depthFirst(t, graph)[1:] {
		path = append([]string{box.Label}, path[len(path)-box.Level+1:]...)
		if box.Self > 0 {
			found.add(path, nil, box.Self)
		}
	}
	return found
}

// One side of a comparison, as a flame graph of its own.
func side(graph *querierv1.FlameGraphDiff, which int) *querierv1.FlameGraph {
	own := &querierv1.FlameGraph{Names: graph.Names, Total: []int64{graph.LeftTicks, graph.RightTicks}[which]}
	for _, level := range graph.Levels {
		var values []int64
		var gap int64
		for box := range slices.Chunk(level.Values, 7) {
			if gap += box[3*which]; box[3*which+1] > 0 {
				values, gap = append(values, gap, box[3*which+1], box[3*which+2], box[6]), 0
			}
		}
		own.Levels = append(own.Levels, &querierv1.Level{Values: values})
	}
	return own
}

func asPprof(t *testing.T, message *googlev1.Profile) *profile.Profile {
	t.Helper()
	encoded, err := proto.Marshal(message)
	check(t, err)
	parsed, err := profile.ParseData(encoded)
	check(t, err)
	return parsed
}

// The answer of a `render` route, with its levels in the messages' form.
func (e *exporter) render(t *testing.T, route string, query url.Values) (graph *querierv1.FlameGraphDiff, metadata string) {
	t.Helper()
	var answer struct {
		Flamebearer struct {
			Names    []string
			Levels   [][]int64
			NumTicks int64
		}
		Metadata              struct{ Format, Units string }
		LeftTicks, RightTicks int64
	}
	check(t, json.Unmarshal(e.get(t, "/pyroscope/"+route+"?"+query.Encode()).body, &answer))
	graph = &querierv1.FlameGraphDiff{Names: answer.Flamebearer.Names, Total: answer.Flamebearer.NumTicks,
		LeftTicks: answer.LeftTicks, RightTicks: answer.RightTicks}
	for _, values := range answer.Flamebearer.Levels {
		graph.Levels = append(graph.Levels, &querierv1.Level{Values: values})
	}
	return graph, fmt.Sprint(answer.Metadata)
}

func TestFiltersAreAppliedOrRefused(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig()})
	e.waitForStacks(t)
	start, end, parsed := e.closedWindows(t, cpuType)
	var callSite []string
	for _, sample := range parsed.Sample {
		if names := functionNames(sample); slices.Contains(names, "price_basket") && slices.Contains(names, "main") {
			callSite = names[slices.Index(names, "price_basket"):]
		}
	}
	slices.Reverse(callSite)
	want, filter := stacksUnder(parsed, callSite...), &typesv1.StackTraceSelector{}
	for _, name := range callSite {
		filter.CallSite = append(filter.CallSite, &typesv1.Location{Name: name})
	}

	for codec, options := range map[string][]connect.ClientOption{"protobuf": nil, "JSON": {connect.WithProtoJSON()}} {
		client := e.querier(options...)
		merge := func(request *querierv1.SelectMergeStacktracesRequest) (*connect.Response[querierv1.SelectMergeStacktracesResponse], error) {
			request.ProfileTypeID, request.Start, request.End = cpuType, start, end
			return client.SelectMergeStacktraces(t.Context(), connect.NewRequest(request))
		}
		t.Run("a call site in "+codec, func(t *testing.T) {
			merged, err := merge(&querierv1.SelectMergeStacktracesRequest{StackTraceSelector: filter})
			check(t, err)
			graphStacks(t, merged.Msg.Flamegraph).assertEquals(t, want)
			merged, err = merge(&querierv1.SelectMergeStacktracesRequest{
				StackTraceSelector: filter, Format: querierv1.ProfileFormat_PROFILE_FORMAT_PPROF})
			check(t, err)
			stacksUnder(asPprof(t, merged.Msg.Pprof.Profile)).assertEquals(t, want)

			series, err := client.SelectSeries(t.Context(), connect.NewRequest(&querierv1.SelectSeriesRequest{
				ProfileTypeID: cpuType, Start: start - 1000, End: end, Step: 3600, StackTraceSelector: filter}))
			check(t, err)
			if points := series.Msg.Series[0].Points; len(points) != 1 || int64(points[0].Value) != want.total("") {
				t.Errorf("%v, want %d", points, want.total(""))
			}
			// A call site begins at the root.
			merged, err = merge(&querierv1.SelectMergeStacktracesRequest{
				StackTraceSelector: &typesv1.StackTraceSelector{CallSite: filter.CallSite[1:]}})
			if err != nil || merged.Msg.Flamegraph != nil {
				t.Error(merged, err)
			}
		})

		t.Run("what cannot be served in "+codec, func(t *testing.T) {
			ids := []string{"00f067aa0ba902b7"}
			failures := map[string]error{}
			for cause, request := range map[string]*querierv1.SelectMergeStacktracesRequest{
				"span ID":    {SpanSelector: ids},
				"trace ID":   {TraceIdSelector: ids},
				"profile ID": {ProfileIdSelector: ids},
				"PGO":        {StackTraceSelector: &typesv1.StackTraceSelector{GoPgo: &typesv1.GoPGO{KeepLocations: 5}}},
				"format":     {Format: querierv1.ProfileFormat_PROFILE_FORMAT_TREE},
			} {
				_, failures[cause] = merge(request)
			}
			_, failures["by profile ID"] = client.SelectMergeProfile(t.Context(), connect.NewRequest(
				&querierv1.SelectMergeProfileRequest{ProfileTypeID: cpuType, ProfileIdSelector: ids}))
			_, failures["averages"] = client.SelectSeries(t.Context(), connect.NewRequest(&querierv1.SelectSeriesRequest{
				ProfileTypeID: cpuType, Step: 15, Aggregation: typesv1.TimeSeriesAggregationType_TIME_SERIES_AGGREGATION_TYPE_AVERAGE.Enum()}))
			for cause, err := range failures {
				if connect.CodeOf(err) != connect.CodeUnimplemented || !strings.Contains(err.Error(), cause) {
					t.Errorf("%s: %v", cause, err)
				}
			}
		})
	}

	t.Run("Drilldown's function details, in its mixed spelling", func(t *testing.T) {
		sites, err := json.Marshal(filter.CallSite)
		check(t, err)
		var details googlev1.Profile
		e.callInJSON(t, "SelectMergeProfile", fmt.Sprintf(`{"profile_typeID": %q, "label_selector": "{node=\"test-node\",}",
			"start": %d, "end": %d, "stackTraceSelector": {"call_site": %s}, "maxNodes": 500}`, cpuType, start, end, sites), &details)
		stacksUnder(asPprof(t, &details)).assertEquals(t, want)
	})
}

func TestProfilesDrilldownsCallsAreAnsweredFromTheHistory(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig()})
	e.waitForStacks(t)
	_, _, older := e.closedWindows(t, cpuType)
	middle := time.Unix(0, older.TimeNanos+older.DurationNanos)
	var newer *profile.Profile
	eventually(t, "later windows", func() bool {
		newer = e.windows(t, cpuType, middle, middle.Add(time.Hour))
		return len(newer.Sample) > 0
	})
	start, end := older.TimeNanos/1e6+5, (newer.TimeNanos+newer.DurationNanos)/1e6-5
	both := e.windows(t, cpuType, time.UnixMilli(start-5), time.UnixMilli(end+5))

	t.Run("it finds data and settings", func(t *testing.T) {
		var stats typesv1.GetProfileStatsResponse
		body := e.callInJSON(t, "GetProfileStats", "{}", &stats)
		if !strings.Contains(string(body), `"dataIngested":true`) || stats.OldestProfileTime > start || stats.NewestProfileTime < end {
			t.Errorf("%s", body)
		}
		settings := e.request(t, "POST", "/settings.v1.SettingsService/Get", []byte("{}"), "Content-Type", "application/json")
		if settings.status != 200 || string(settings.body) != "{}" {
			t.Errorf("%d %s", settings.status, settings.body)
		}
	})

	t.Run("it lists each service with each of its types once", func(t *testing.T) {
		var got, want []string
		for typeID := range routes {
			for _, sample := range e.windows(t, typeID, time.UnixMilli(start-5), time.UnixMilli(end+5)).Sample {
				want = append(want, fmt.Sprintf("__profile_type__=%s service_name=%s ", typeID, sample.Label["service_name"][0]))
			}
		}
		var series querierv1.SeriesResponse
		body := e.callInJSON(t, "Series", fmt.Sprintf(
			`{"start": %d, "end": %d, "labelNames": ["service_name", "__profile_type__"], "matchers": []}`, start, end), &series)
		for _, set := range series.LabelsSet {
			text := ""
			for _, pair := range set.Labels {
				text += pair.Name + "=" + pair.Value + " "
			}
			got = append(got, text)
		}
		slices.Sort(got)
		if slices.Sort(want); !slices.Equal(got, slices.Compact(want)) || !strings.Contains(string(body), `"labelsSet"`) {
			t.Errorf("got %s\nwant %v", body, want)
		}
	})

	t.Run("it lists labels and their values", func(t *testing.T) {
		rest := fmt.Sprintf(`"matchers": [%q], "start": %d, "end": %d}`, `{__profile_type__="`+slowType+`", }`, start, end)
		var names typesv1.LabelNamesResponse
		var values typesv1.LabelValuesResponse
		e.callInJSON(t, "LabelNames", "{"+rest, &names)
		e.callInJSON(t, "LabelValues", `{"name": "probe", `+rest, &values)
		if !slices.Contains(names.Names, "probe") || !slices.Contains(values.Names, "wait_for_disk") {
			t.Error(names.Names, values.Names)
		}
	})

	query := cpuType + `{node="test-node",}`
	comparison := url.Values{"max-nodes": {"16384"},
		"leftQuery": {query}, "leftFrom": {fmt.Sprint(start)}, "leftUntil": {fmt.Sprint(middle.UnixMilli() - 5)},
		"rightQuery": {query}, "rightFrom": {fmt.Sprint(middle.UnixMilli() + 5)}, "rightUntil": {fmt.Sprint(end)}}

	t.Run("each side of a comparison equals its pprof", func(t *testing.T) {
		rendered, metadata := e.render(t, "render-diff", comparison)
		if metadata != "{double samples}" || rendered.Total != rendered.LeftTicks+rendered.RightTicks {
			t.Error(metadata, rendered)
		}
		graphs := []*querierv1.FlameGraphDiff{rendered}
		for _, options := range [][]connect.ClientOption{nil, {connect.WithProtoJSON()}} {
			diff, err := e.querier(options...).Diff(t.Context(), connect.NewRequest(&querierv1.DiffRequest{
				Left:  &querierv1.SelectMergeStacktracesRequest{ProfileTypeID: cpuType, Start: start, End: middle.UnixMilli() - 5},
				Right: &querierv1.SelectMergeStacktracesRequest{ProfileTypeID: cpuType, Start: middle.UnixMilli() + 5, End: end}}))
			check(t, err)
			graphs = append(graphs, diff.Msg.Flamegraph)
		}
		for _, graph := range graphs {
			graphStacks(t, side(graph, 0)).assertEquals(t, stacksUnder(older))
			graphStacks(t, side(graph, 1)).assertEquals(t, stacksUnder(newer))
		}
	})

	t.Run("a pruned comparison keeps both totals, and one side may be empty", func(t *testing.T) {
		pruned := maps.Clone(comparison)
		pruned.Set("max-nodes", "3")
		graph, _ := e.render(t, "render-diff", pruned)
		for which, parsed := range []*profile.Profile{older, newer} {
			if got := graphStacks(t, side(graph, which)); got.total("") != stacksUnder(parsed).total("") || got.total("other") == 0 {
				t.Errorf("side %d: %v", which, got)
			}
		}
		pruned.Set("leftQuery", cpuType+`{node="another"}`)
		if graph, _ := e.render(t, "render-diff", pruned); graph.LeftTicks != 0 || graph.Total != stacksUnder(newer).total("") {
			t.Error(graph)
		}
	})

	t.Run("the exports equal the pprof", func(t *testing.T) {
		graph, metadata := e.render(t, "render", url.Values{
			"query": {query}, "from": {fmt.Sprint(start)}, "until": {fmt.Sprint(end)}, "format": {"json"}})
		graphStacks(t, &querierv1.FlameGraph{Names: graph.Names, Levels: graph.Levels, Total: graph.Total}).assertEquals(t, stacksUnder(both))
		if _, counted := e.render(t, "render", url.Values{"query": {dropsType}, "from": {"now-1h"}}); metadata != "{single samples}" || counted != "{single count}" {
			t.Error(metadata, counted)
		}
		exported, err := e.querier().SelectMergeProfile(t.Context(), connect.NewRequest(
			&querierv1.SelectMergeProfileRequest{ProfileTypeID: cpuType, Start: start, End: end}))
		check(t, err)
		stacksUnder(asPprof(t, exported.Msg)).assertEquals(t, stacksUnder(both))
	})

	t.Run("mistakes are named in JSON", func(t *testing.T) {
		for cause, change := range map[string][2]string{
			"same profile type": {"rightQuery", slowType},
			"bad selector":      {"leftQuery", cpuType + "{a="},
			"leftFrom":          {"leftFrom", "yesterday"},
			"rightUntil":        {"rightUntil", fmt.Sprint(time.Now().UnixNano())},
			"spanSelector":      {"spanSelector", "00f067aa0ba902b7"},
			"averages":          {"aggregation", "avg"},
		} {
			wrong := maps.Clone(comparison)
			wrong.Set(change[0], change[1])
			got := e.request(t, "GET", "/pyroscope/render-diff?"+wrong.Encode(), nil)
			var refusal struct{ Message string }
			status := 400
			if !comparison.Has(change[0]) {
				status = 501
			}
			if json.Unmarshal(got.body, &refusal) != nil || got.status != status || !strings.Contains(refusal.Message, cause) {
				t.Errorf("%s: %d %s", cause, got.status, got.body)
			}
		}
	})
}
