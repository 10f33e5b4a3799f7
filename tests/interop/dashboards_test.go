package interop

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/datasource"
	"github.com/grafana/grafana-foundation-sdk/go/grafanapyroscope"
	"github.com/grafana/grafana-foundation-sdk/go/heatmap"
	promql "github.com/grafana/grafana-foundation-sdk/go/prometheus"
	"github.com/grafana/grafana-foundation-sdk/go/timeseries"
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

// The Prometheus data source reads this key of an annotation, but the SDK's schema lacks it.
var textFormat = regexp.MustCompile(`,\s*"textFormat": "[^"]*"`)

// The SDK returns an error even if it has no complaint, with an empty text.
func strictComplaints(content string) string {
	if err := new(dashboard.Dashboard).UnmarshalJSONStrict([]byte(textFormat.ReplaceAllString(content, ""))); err != nil {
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
