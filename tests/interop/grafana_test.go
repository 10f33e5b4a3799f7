package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Makes a cgroup that is named like a systemd unit, and returns how to put a process there. The process
// must be started afterwards, so that it is ended first.
func makeUnit(t *testing.T) func(pid int) {
	var folders []string
	for _, mount := range []string{"", "cpu", "pids", "unified"} {
		root := filepath.Join("/sys/fs/cgroup", mount)
		if _, err := os.Stat(filepath.Join(root, "cgroup.procs")); err != nil {
			continue
		}
		if mount == "" {
			check(t, os.WriteFile(filepath.Join(root, "cgroup.subtree_control"), []byte("+cpu"), 0))
		}
		folder := filepath.Join(root, fmt.Sprintf("shop-%d.service", os.Getpid()))
		check(t, os.Mkdir(folder, 0o755))
		t.Cleanup(func() { eventually(t, "the cgroup to empty", func() bool { return os.Remove(folder) == nil }) })
		folders = append(folders, folder)
	}
	return func(pid int) {
		for _, folder := range folders {
			check(t, os.WriteFile(filepath.Join(folder, "cgroup.procs"), fmt.Append(nil, pid), 0))
		}
	}
}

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
	enterUnit := makeUnit(t)
	busy := start(t, setup{config: config + fmt.Sprintf("drops: {uplinks: [lo]}\nexport: {pyroscope: {url: %q}}\nstorage: {dir: %q}", startPyroscope(t).url, t.TempDir())})
	enterUnit(busy.shop.command.Process.Pid)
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
