package interop

// Stand-ins for the server halves of Grafana's two data sources, which turn answers into data frames.
// Unlike the real ones, they do not align steps to the clock, thin out exemplars, or turn CPU time into cores.

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"connectrpc.com/connect"
	querierv1 "github.com/grafana/pyroscope/api/gen/proto/go/querier/v1"
	"github.com/grafana/pyroscope/api/gen/proto/go/querier/v1/querierv1connect"
	typesv1 "github.com/grafana/pyroscope/api/gen/proto/go/types/v1"
)

// Grafana's default for both Prometheus's scrape interval and Pyroscope's least step, in milliseconds.
const defaultStep = 15000

type panelQuery struct {
	RefID      string
	Datasource struct{ UID string }
	IntervalMs int64
	from, to   int64

	Expr, LegendFormat string
	Exemplar           bool

	QueryType, ProfileTypeID, LabelSelector string
	GroupBy                                 []string
	Limit                                   *int64
}

// A data frame in Grafana's JSON form.
func dataFrame(meta object, fields []object, rows [][]any) object {
	columns := make([][]any, len(fields))
	for index := range columns {
		columns[index] = []any{}
		for _, row := range rows {
			columns[index] = append(columns[index], row[index])
		}
	}
	return object{"schema": object{"meta": meta, "fields": fields}, "data": object{"values": columns}}
}

func fieldsOf(kind string, names ...string) (fields []object) {
	for _, name := range names {
		fields = append(fields, object{"name": name, "type": kind, "config": object{}})
	}
	return fields
}

func timeAnd(numbers ...string) []object {
	return append(fieldsOf("time", "Time"), fieldsOf("number", numbers...)...)
}

// One of Prometheus's numbers, which are strings. JSON has only null for those that are not finite.
func finite(text any) any {
	if value, err := strconv.ParseFloat(text.(string), 64); err == nil && !math.IsNaN(value) && !math.IsInf(value, 0) {
		return value
	}
	return nil
}

func (s dataSource) askPrometheus(path string, parameters url.Values, data any) error {
	response, err := http.PostForm(s.URL+"/api/v1/"+path, parameters)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	envelope := struct {
		Error string
		Data  any
	}{Data: data}
	if err := json.NewDecoder(response.Body).Decode(&envelope); err != nil || envelope.Error == "" {
		return err
	}
	return errors.New(parameters.Get("query") + ": " + envelope.Error)
}

var legendLabel = regexp.MustCompile(`\{\{\w+\}\}`)

func (s dataSource) metricFrames(_ *testing.T, query panelQuery) (frames []object, err error) {
	step := max(query.IntervalMs, defaultStep)
	seconds := func(milliseconds int64) []string { return []string{fmt.Sprintf("%.3f", float64(milliseconds)/1000)} }
	expression := strings.ReplaceAll(query.Expr, "$__rate_interval", fmt.Sprint(max(step+defaultStep, 4*defaultStep), "ms"))
	parameters := url.Values{"query": {expression}, "start": seconds(query.from), "end": seconds(query.to), "step": seconds(step)}
	var data struct {
		Result []struct {
			Metric             map[string]string
			Values, Histograms [][2]any
		}
	}
	if err := s.askPrometheus("query_range", parameters, &data); err != nil {
		return nil, err
	}
	for _, series := range data.Result {
		var rows [][]any
		for _, point := range series.Values {
			rows = append(rows, []any{point[0].(float64) * 1000, finite(point[1])})
		}
		meta, fields := object{}, timeAnd("Value")
		for _, point := range series.Histograms {
			meta, fields = object{"type": "heatmap-cells"}, timeAnd("yMin", "yMax", "count")
			buckets, _ := point[1].(object)["buckets"].([]any)
			for _, bucket := range buckets {
				cell := bucket.([]any)
				rows = append(rows, []any{point[0].(float64) * 1000, finite(cell[1]), finite(cell[2]), finite(cell[3])})
			}
		}
		legend := legendLabel.ReplaceAllStringFunc(query.LegendFormat, func(use string) string { return series.Metric[strings.Trim(use, "{}")] })
		fields[1]["labels"], fields[1]["config"] = series.Metric, object{"displayNameFromDS": legend}
		frames = append(frames, dataFrame(meta, fields, rows))
	}
	if len(frames) == 0 {
		frames = append(frames, dataFrame(object{}, []object{}, nil))
	}
	if !query.Exemplar {
		return frames, nil
	}
	exemplars, err := s.exemplarFrame(parameters)
	return append(frames, exemplars), err
}

// One row for each exemplar, and one field for each label of an exemplar or of its series.
func (s dataSource) exemplarFrame(parameters url.Values) (object, error) {
	var data []struct {
		SeriesLabels map[string]string
		Exemplars    []struct {
			Labels    map[string]string
			Value     string
			Timestamp float64
		}
	}
	err := s.askPrometheus("query_exemplars", parameters, &data)
	all := map[string]string{}
	for _, series := range data {
		for _, one := range series.Exemplars {
			maps.Copy(one.Labels, series.SeriesLabels)
			maps.Copy(all, one.Labels)
		}
	}
	names := slices.Sorted(maps.Keys(all))
	var rows [][]any
	for _, series := range data {
		for _, one := range series.Exemplars {
			row := []any{one.Timestamp * 1000, finite(one.Value)}
			for _, name := range names {
				row = append(row, one.Labels[name])
			}
			rows = append(rows, row)
		}
	}
	return dataFrame(object{"custom": object{"resultType": "exemplar"}}, append(timeAnd("Value"), fieldsOf("string", names...)...), rows), err
}

func (s dataSource) querier() querierv1connect.QuerierServiceClient {
	return querierv1connect.NewQuerierServiceClient(http.DefaultClient, s.URL)
}

func (s dataSource) labelValues(request *http.Request) (any, error) {
	response, err := s.querier().LabelValues(request.Context(), connect.NewRequest(&typesv1.LabelValuesRequest{
		Name: request.FormValue("label"), Matchers: []string{request.FormValue("query")}}))
	if err != nil {
		return nil, err
	}
	return append([]string{}, response.Msg.Names...), nil
}

func (s dataSource) profileFrames(t *testing.T, query panelQuery) (frames []object, err error) {
	if query.QueryType == "profile" {
		return s.flameGraphFrames(t, query)
	}
	response, err := s.querier().SelectSeries(t.Context(), connect.NewRequest(&querierv1.SelectSeriesRequest{
		ProfileTypeID: query.ProfileTypeID, LabelSelector: query.LabelSelector, Start: query.from, End: query.to,
		Step: float64(max(query.IntervalMs, defaultStep)) / 1000, GroupBy: query.GroupBy, Limit: query.Limit}))
	if err != nil {
		return nil, err
	}
	for _, series := range response.Msg.Series {
		fields, labels := timeAnd("Value"), map[string]string{}
		for _, label := range series.Labels {
			labels[label.Name] = label.Value
		}
		fields[1]["labels"] = labels
		var rows [][]any
		for _, point := range series.Points {
			rows = append(rows, []any{point.Timestamp, point.Value})
		}
		frames = append(frames, dataFrame(object{}, fields, rows))
	}
	return frames, nil
}

func (s dataSource) flameGraphFrames(t *testing.T, query panelQuery) ([]object, error) {
	response, err := s.querier().SelectMergeStacktraces(t.Context(), connect.NewRequest(&querierv1.SelectMergeStacktracesRequest{
		ProfileTypeID: query.ProfileTypeID, LabelSelector: query.LabelSelector, Start: query.from, End: query.to}))
	if err != nil {
		return nil, err
	}
	var rows [][]any
	if graph := response.Msg.Flamegraph; graph != nil {
		for _, box := range depthFirst(t, graph) {
			rows = append(rows, []any{box.Level, box.Value, box.Self, box.Label})
		}
	}
	return []object{dataFrame(object{}, append(fieldsOf("number", "level", "value", "self"), fieldsOf("string", "label")...), rows)}, nil
}
