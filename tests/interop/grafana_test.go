package interop

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
)

func TestTheDashboardsWorkInGrafanasScenes(t *testing.T) {
	t.Parallel()
	// Read as regular expressions, the first name does not match itself, and the second matches the first.
	nodes := []string{"rack+1:a", "rack.1.a", "spare (b)"}
	const probe = "disk+wait&co"
	named := func(node string) string {
		return strings.NewReplacer("test-node", fmt.Sprintf("%q", node), "{function:", fmt.Sprintf("{name: %q, function:", probe)).Replace(usualConfig())
	}
	// Often enough to catch the shop in a softirq.
	config := strings.Replace(named(nodes[0]), "frequency: 199", "frequency: 997", 1)
	busy := start(t, setup{config: config + fmt.Sprintf("drops: {uplinks: [lo]}\nexport: {pyroscope: {url: %q}}", startPyroscope(t).url)})
	instances := []string{busy.address}
	for _, node := range nodes[1:] {
		instances = append(instances, start(t, setup{config: named(node) + "default_probes: false\ndrops: {enabled: false}", mode: "calls"}).address)
	}

	sources := []dataSource{provisioned(t, "grafana-pyroscope-datasource", map[string]string{"PYROSCOPE_URL": busy.url})}
	for _, server := range [][2]string{{"classic", "exemplar-storage"}, {"native", "exemplar-storage,native-histograms"}} {
		source := provisioned(t, "prometheus", map[string]string{"PROMETHEUS_URL": startPrometheus(t, instances, "--enable-feature="+server[1]).url})
		source.Name, source.UID = server[0], server[0]
		sources = append(sources, source)
	}
	fleet, err := json.Marshal(object{"nodes": nodes, "instances": instances, "probe": probe})
	check(t, err)
	inBrowser(t, "dashboards.test.js", "GRAFANA="+startGrafanaStandIn(t, sources...), "FLEET="+string(fleet))
}
