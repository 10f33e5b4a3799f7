package interop

// A stand-in for the Grafana server: it reads the provisioning file, and passes queries on to the data
// sources in grafana_frames_test.go.

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"regexp"
	"slices"
	"testing"

	"go.yaml.in/yaml/v3"
)

type object = map[string]any

type dataSource struct {
	Name     string `json:"name"`
	UID      string `json:"uid"`
	Type     string `json:"type"`
	URL      string `json:"url"`
	JSONData object `json:"jsonData" yaml:"jsonData"`
}

// The provisioned data source of that type. In the file, $NAME is taken from the environment and $$ is a $.
func provisioned(t *testing.T, kind string, environment map[string]string) dataSource {
	t.Helper()
	content, err := os.ReadFile("../../dashboards/provisioning/datasources.yml")
	check(t, err)
	environment["$"] = "$"
	var file struct{ Datasources []dataSource }
	check(t, yaml.Unmarshal([]byte(os.Expand(string(content), func(name string) string { return environment[name] })), &file))
	index := slices.IndexFunc(file.Datasources, func(source dataSource) bool { return source.Type == kind })
	if index < 0 {
		t.Fatalf("no %s data source is provisioned", kind)
	}
	return file.Datasources[index]
}

// The browser fills in all variables but Grafana's own, which start with __.
var variableUse = regexp.MustCompile(`\$\{?[a-zA-Z]\w*`)

// Returns the server's URL.
func startGrafanaStandIn(t *testing.T, sources ...dataSource) string {
	routes := http.NewServeMux()
	reply := func(pattern string, answer func(*http.Request) (any, error)) {
		routes.HandleFunc(pattern, func(writer http.ResponseWriter, request *http.Request) {
			body, err := answer(request)
			if err != nil {
				writer.WriteHeader(http.StatusBadRequest)
				body = object{"message": err.Error()}
			}
			json.NewEncoder(writer).Encode(body)
		})
	}
	routes.HandleFunc("/{$}", func(writer http.ResponseWriter, _ *http.Request) { writer.Write([]byte("<!doctype html>")) })
	reply("/api/datasources", func(*http.Request) (any, error) { return sources, nil })
	byUID := map[string]dataSource{}
	for _, source := range sources {
		byUID[source.UID] = source
		resources := "/api/datasources/uid/" + source.UID + "/resources"
		if source.Type == "prometheus" {
			target, err := url.Parse(source.URL)
			check(t, err)
			routes.Handle(resources+"/", http.StripPrefix(resources, httputil.NewSingleHostReverseProxy(target)))
		} else {
			reply(resources+"/labelValues", source.labelValues)
		}
	}
	reply("/api/ds/query", func(request *http.Request) (any, error) {
		var body struct {
			From, To int64 `json:",string"`
			Queries  []panelQuery
		}
		if err := json.NewDecoder(request.Body).Decode(&body); err != nil {
			return nil, err
		}
		results := object{}
		for _, query := range body.Queries {
			if use := variableUse.FindString(query.Expr + query.LabelSelector); use != "" {
				return nil, errors.New(use + " is not defined")
			}
			query.from, query.to = body.From, body.To
			source, run := byUID[query.Datasource.UID], dataSource.profileFrames
			if source.Type == "prometheus" {
				run = dataSource.metricFrames
			}
			frames, err := run(source, t, query)
			if err != nil {
				return nil, err
			}
			results[query.RefID] = object{"frames": frames}
		}
		return object{"results": results}, nil
	})
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	return server.URL
}
