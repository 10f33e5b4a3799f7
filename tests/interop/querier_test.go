package interop

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/google/pprof/profile"
	querierv1 "github.com/grafana/pyroscope/api/gen/proto/go/querier/v1"
	"github.com/grafana/pyroscope/api/gen/proto/go/querier/v1/querierv1connect"
	typesv1 "github.com/grafana/pyroscope/api/gen/proto/go/types/v1"
)

func (e *exporter) querier(options ...connect.ClientOption) querierv1connect.QuerierServiceClient {
	return querierv1connect.NewQuerierServiceClient(e.client, e.url, options...)
}

// Unix milliseconds just inside the windows that are closed by now, and those windows' profile.
func (e *exporter) closedWindows(t *testing.T, typeID string) (start, end int64, parsed *profile.Profile) {
	t.Helper()
	parsed = e.pprof(t, routes[typeID]+"?since=1h")
	return parsed.TimeNanos/1e6 + 5, (parsed.TimeNanos+parsed.DurationNanos)/1e6 - 5, parsed
}

// A row of the data frame that Grafana's flame graph panel takes.
type row struct {
	Level int    `json:"level"`
	Label string `json:"label"`
	Value int64  `json:"value"`
	Self  int64  `json:"self"`
}

// Reads the levels as Grafana's data source does: a box's parent is the box above that spans it.
func depthFirst(t *testing.T, graph *querierv1.FlameGraph) (rows []row) {
	t.Helper()
	boxes := 0
	var visit func(level int, from, until int64)
	visit = func(level int, from, until int64) {
		if level == len(graph.Levels) {
			return
		}
		var end int64
		for box := range slices.Chunk(graph.Levels[level].Values, 4) {
			start := end + box[0]
			if end = start + box[1]; start >= from && end <= until {
				rows = append(rows, row{level, graph.Names[box[3]], box[1], box[2]})
				visit(level+1, start+box[2], end)
			}
		}
	}
	visit(0, 0, graph.Total)
	for _, level := range graph.Levels {
		boxes += len(level.Values) / 4
	}
	if len(rows) != boxes {
		t.Fatalf("%d of %d boxes lie under a parent", len(rows), boxes)
	}
	return rows
}

func (e *exporter) flameGraph(t *testing.T, request *querierv1.SelectMergeStacktracesRequest) *querierv1.FlameGraph {
	t.Helper()
	response, err := e.querier().SelectMergeStacktraces(t.Context(), connect.NewRequest(request))
	check(t, err)
	return response.Msg.Flamegraph
}

func TestGrafanasCallsAreAnsweredFromTheHistory(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig() + "labels: {cluster: test}"})
	e.waitForStacks(t)
	client := e.querier(connect.WithSendGzip())

	t.Run("the health check lists the profile types", func(t *testing.T) {
		response, err := client.ProfileTypes(t.Context(), connect.NewRequest(&querierv1.ProfileTypesRequest{Start: 1000, End: 4000}))
		check(t, err)
		var ids []string
		for _, one := range response.Msg.ProfileTypes {
			if one.ID == strings.Join([]string{one.Name, one.SampleType, one.SampleUnit, one.PeriodType, one.PeriodUnit}, ":") {
				ids = append(ids, one.ID)
			}
		}
		if !slices.Equal(ids, []string{cpuType, waitsType, slowType, dropsType, "events:events:count:events:count"}) {
			t.Error(ids)
		}
	})

	t.Run("labels are listed for one profile type", func(t *testing.T) {
		matchers := []string{`{__profile_type__="` + cpuType + `"}`}
		names, err := client.LabelNames(t.Context(), connect.NewRequest(&typesv1.LabelNamesRequest{Matchers: matchers}))
		check(t, err)
		for name, wanted := range map[string]bool{"comm": true, "node": true, "service_name": true, "cluster": true, "probe": false} {
			if slices.Contains(names.Msg.Names, name) != wanted {
				t.Errorf("%s in %v", name, names.Msg.Names)
			}
		}
		values, err := client.LabelValues(t.Context(), connect.NewRequest(&typesv1.LabelValuesRequest{
			Name: "comm", Matchers: matchers, Start: 1, End: time.Now().UnixMilli()}))
		check(t, err)
		if !slices.Contains(values.Msg.Names, "shop") {
			t.Error(values.Msg.Names)
		}
	})

	for typeID := range routes {
		start, end, parsed := e.closedWindows(t, typeID)
		t.Run("the flame graph equals the pprof of "+routes[typeID], func(t *testing.T) {
			graphStacks(t, e.flameGraph(t, &querierv1.SelectMergeStacktracesRequest{ProfileTypeID: typeID,
				LabelSelector: `{cluster="test", node=~"test-.*"}`, Start: start, End: end})).assertEquals(t, stacksUnder(parsed))
		})

		t.Run("the series add up to the pprof of "+routes[typeID], func(t *testing.T) {
			response, err := client.SelectSeries(t.Context(), connect.NewRequest(&querierv1.SelectSeriesRequest{
				ProfileTypeID: typeID, LabelSelector: "{}", Start: start, End: end, Step: 1.5, GroupBy: []string{"context"}}))
			check(t, err)
			all, rest := pprofStacks(parsed, nil), 0.0
			for _, series := range response.Msg.Series {
				sum := 0.0
				for _, point := range series.Points {
					sum += point.Value
					if (point.Timestamp-start)%1500 != 0 {
						t.Errorf("a point at %d is not on a step from %d", point.Timestamp, start)
					}
				}
				// Drops of which no stack was taken have no context.
				want := all.total("") - all.total("context:")
				if len(series.Labels) > 0 {
					want = all.total("context:" + series.Labels[0].Value)
				}
				if math.Abs(sum-float64(want)) > 0.5 {
					t.Errorf("%v: %v, want %d", series.Labels, sum, want)
				}
				rest += sum
			}
			if math.Abs(rest-float64(all.total(""))) > 0.5 {
				t.Errorf("%v in all, want %d", rest, all.total(""))
			}
		})
	}

	t.Run("a selector that matches nothing gives no flame graph", func(t *testing.T) {
		if graph := e.flameGraph(t, &querierv1.SelectMergeStacktracesRequest{
			ProfileTypeID: cpuType, LabelSelector: `{cluster!="test"}`, End: time.Now().UnixMilli()}); graph != nil {
			t.Error(graph)
		}
	})

	t.Run("mistakes get Connect's codes", func(t *testing.T) {
		for cause, request := range map[string]*querierv1.SelectSeriesRequest{
			"bad selector":    {ProfileTypeID: cpuType, LabelSelector: "{comm=", Step: 15},
			"no profile type": {ProfileTypeID: "memory", Step: 15},
			"step":            {ProfileTypeID: cpuType, Step: math.NaN()},
			"after end":       {ProfileTypeID: cpuType, Step: 15, Start: math.MaxInt64, End: 1},
		} {
			_, err := client.SelectSeries(t.Context(), connect.NewRequest(request))
			if connect.CodeOf(err) != connect.CodeInvalidArgument || !strings.Contains(err.Error(), cause) {
				t.Errorf("%s: %v", cause, err)
			}
		}
		if _, err := client.SelectHeatmap(t.Context(), connect.NewRequest(&querierv1.SelectHeatmapRequest{})); connect.CodeOf(err) != connect.CodeUnimplemented {
			t.Error(err)
		}
	})
}

func TestAPrunedFlameGraphKeepsItsTotal(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig(), mode: "tree"})
	eventually(t, "many stacks", func() bool { return len(e.pprof(t, "profile?since=1h").Sample) > 100 })
	start, end, parsed := e.closedWindows(t, cpuType)
	most := int64(40)
	var named, total int64
	for _, box := range depthFirst(t, e.flameGraph(t, &querierv1.SelectMergeStacktracesRequest{
		ProfileTypeID: cpuType, Start: start, End: end, MaxNodes: &most})) {
		total += box.Self
		if box.Label != "other" {
			named++
		}
	}
	if want := pprofStacks(parsed, nil).total(""); named != most || total != want {
		t.Errorf("%d named boxes; total %d, want %d", named, total, want)
	}
}
