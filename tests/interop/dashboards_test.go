package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/datasource"
	"github.com/grafana/grafana-foundation-sdk/go/grafanapyroscope"
	"github.com/grafana/grafana-foundation-sdk/go/heatmap"
	promql "github.com/grafana/grafana-foundation-sdk/go/prometheus"
	"github.com/grafana/grafana-foundation-sdk/go/timeseries"
	querierv1 "github.com/grafana/pyroscope/api/gen/proto/go/querier/v1"
	typesv1 "github.com/grafana/pyroscope/api/gen/proto/go/types/v1"
)

func dashboardFiles(t *testing.T) map[string][]byte {
	t.Helper()
	paths, err := filepath.Glob("../../dashboards/*.json")
	check(t, err)
	files := map[string][]byte{}
	for _, path := range paths {
		files[strings.TrimSuffix(filepath.Base(path), ".json")], err = os.ReadFile(path)
		check(t, err)
	}
	if len(files) == 0 {
		t.Fatal("no dashboards")
	}
	return files
}

// The SDK returns an error even if it has no complaint, with an empty text.
func strictComplaints(content string) string {
	if err := new(dashboard.Dashboard).UnmarshalJSONStrict([]byte(content)); err != nil {
		return err.Error()
	}
	return ""
}

// Registers the schemas that the dashboards use. All of the SDK's would add minutes of compiling.
func registerSchemas() *cog.Runtime {
	schemas := cog.NewRuntime()
	schemas.RegisterPanelcfgVariant(heatmap.VariantConfig())
	schemas.RegisterPanelcfgVariant(timeseries.VariantConfig())
	schemas.RegisterDataqueryVariant(datasource.VariantConfig())
	schemas.RegisterDataqueryVariant(promql.VariantConfig())
	// The SDK knows these queries by another name than their data source's type.
	profiles := grafanapyroscope.VariantConfig()
	profiles.Identifier = "grafana-pyroscope-datasource"
	schemas.RegisterDataqueryVariant(profiles)
	return schemas
}

// Not parallel: the SDK's schemas are global.
func TestDashboardsPassTheFoundationSDKsStrictDecoding(t *testing.T) {
	schemas := registerSchemas()
	files := dashboardFiles(t)
	for name, content := range files {
		var decoded dashboard.Dashboard
		check(t, json.Unmarshal(content, &decoded))
		if complaints := strictComplaints(string(content)); complaints != "" {
			t.Errorf("%s: %s", name, complaints)
		}
		for _, one := range decoded.Panels {
			// The SDK has no schema for flame graphs.
			if one.Panel == nil || one.Panel.Type == "flamegraph" {
				continue
			}
			if _, known := schemas.ConfigForPanelcfgVariant(one.Panel.Type); !known {
				t.Errorf("%s: add the panel type %s to registerSchemas", name, one.Panel.Type)
			}
		}
		if err := decoded.Validate(); err != nil || *decoded.Uid != "pilotlight-"+name {
			t.Errorf("%s has the uid %s: %v", name, *decoded.Uid, err)
		}
	}
	for _, key := range []string{"refresh", "iconColor", "includeAll", "legendFormat", "labelSelector", "cellGap", "fillOpacity"} {
		if strictComplaints(strings.ReplaceAll(string(files["receive"]), `"`+key+`"`, `"misspelt"`)) == "" {
			t.Errorf("the decoder misses a misspelt %s", key)
		}
	}
}

func TestAlertsLinkToDashboardsAndVariablesThatExist(t *testing.T) {
	t.Parallel()
	alerts, err := os.ReadFile("../../config/alerts.yml")
	check(t, err)
	files := dashboardFiles(t)
	links := regexp.MustCompile(`/d/pilotlight-(\w+)(?:\?var-(\w+))?`).FindAllStringSubmatch(string(alerts), -1)
	for _, link := range links {
		if content := files[link[1]]; content == nil || link[2] != "" && !strings.Contains(string(content), `"name": "`+link[2]+`"`) {
			t.Errorf("%s leads nowhere", link[0])
		}
	}
	if len(links) == 0 {
		t.Error("no alert links to a dashboard")
	}
}

// The queries of a dashboard.
type queries struct {
	Templating struct {
		List []struct {
			Type, Name, AllValue string
			Query                json.RawMessage
		}
	}
	Annotations struct{ List []struct{ Expr string } }
	Panels      []struct {
		Title   string
		Targets []target
	}
}

type target struct {
	Expr, QueryType, ProfileTypeID, LabelSelector string
	GroupBy                                       []string
}

var (
	variable    = regexp.MustCompile(`\$\{(\w+):pipe\}|\$(\w+)`)
	labelValues = regexp.MustCompile(`^label_values\((.*), (\w+)\)$`)
)

type variables map[string]string

func (v variables) fill(t *testing.T, text string) string {
	t.Helper()
	return variable.ReplaceAllStringFunc(text, func(use string) string {
		names := variable.FindStringSubmatch(use)
		value, known := v[names[1]+names[2]]
		if !known {
			t.Fatalf("%s is not defined", use)
		}
		return value
	})
}

// Each variable as Grafana would resolve it, with the shop's probe chosen.
func resolveVariables(t *testing.T, board queries, e *exporter, p prometheus) variables {
	values := variables{"__rate_interval": "1m"}
	for _, own := range board.Templating.List {
		var promQL string
		var profiles struct{ LabelName string }
		switch {
		case own.Type != "query":
		case json.Unmarshal(own.Query, &promQL) == nil:
			parts := labelValues.FindStringSubmatch(values.fill(t, promQL))

			var data struct {
				Result []struct{ Metric map[string]string }
			}
			eventually(t, parts[1], func() bool {
				p.api(t, "query", parts[1], &data)
				return len(data.Result) > 0
			})
			for _, series := range data.Result {
				values[own.Name] = max(values[own.Name], series.Metric[parts[2]])
			}
		default:
			check(t, json.Unmarshal(own.Query, &profiles))
			_, err := e.querier().LabelValues(t.Context(), connect.NewRequest(&typesv1.LabelValuesRequest{Name: profiles.LabelName}))
			check(t, err)
			values[own.Name] = own.AllValue
		}
	}
	return values
}

func (e *exporter) hasProfiles(t *testing.T, query target, selector string) bool {
	start, end := time.Now().Add(-time.Hour).UnixMilli(), time.Now().UnixMilli()
	if query.QueryType == "profile" {
		return e.flameGraph(t, &querierv1.SelectMergeStacktracesRequest{
			ProfileTypeID: query.ProfileTypeID, LabelSelector: selector, Start: start, End: end}) != nil
	}
	response, err := e.querier().SelectSeries(t.Context(), connect.NewRequest(&querierv1.SelectSeriesRequest{
		ProfileTypeID: query.ProfileTypeID, LabelSelector: selector, Start: start, End: end, Step: 15, GroupBy: query.GroupBy}))
	check(t, err)
	return len(response.Msg.Series) > 0
}

func TestEveryPanelHasDataInALiveRun(t *testing.T) {
	t.Parallel()
	// Often enough to catch the shop in a softirq.
	config := strings.Replace(usualConfig(), "frequency: 199", "frequency: 997", 1)
	e := start(t, setup{config: config + fmt.Sprintf("drops: {uplinks: [lo]}\nexport: {pyroscope: {url: %q}}", startPyroscope(t).url)})
	servers := map[string]prometheus{
		"classic": startPrometheus(t, e),
		"native":  startPrometheus(t, e, "--enable-feature=native-histograms"),
	}
	for histograms, p := range servers {
		for name, content := range dashboardFiles(t) {
			t.Run(name+" with "+histograms+" histograms", func(t *testing.T) {
				var board queries
				check(t, json.Unmarshal(content, &board))
				values := resolveVariables(t, board, e, p)
				for _, annotation := range board.Annotations.List {
					// Nothing is an estimate in this run, so this only finds the series that would say so.
					p.waitFor(t, strings.Replace(values.fill(t, annotation.Expr), "> 0", ">= 0", 1))
				}
				for _, panel := range board.Panels {
					for _, query := range panel.Targets {
						if query.Expr != "" {
							p.waitFor(t, values.fill(t, query.Expr))
						} else {
							eventually(t, panel.Title, func() bool { return e.hasProfiles(t, query, values.fill(t, query.LabelSelector)) })
						}
					}
				}
			})
		}
	}
}
