package interop

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	querierv1 "github.com/grafana/pyroscope/api/gen/proto/go/querier/v1"
)

// Runs one of the scripts that drive Chromium.
func inBrowser(t *testing.T, script string, environment ...string) {
	t.Helper()
	command := exec.Command("node", "--test-reporter=spec", script)
	command.Dir, command.Env = "browser", append(os.Environ(), environment...)
	report, err := command.CombinedOutput()
	t.Logf("%s", report)
	check(t, err)
}

func TestGrafanasFlameGraphComponentDrawsOurAnswer(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: usualConfig()})
	e.waitForStacks(t)
	start, end, _ := e.closedWindows(t, cpuType)
	rows, err := json.Marshal(depthFirst(t, e.flameGraph(t, &querierv1.SelectMergeStacktracesRequest{
		ProfileTypeID: cpuType, LabelSelector: "{}", Start: start, End: end})))
	check(t, err)
	inBrowser(t, "grafana.test.js", "ROWS="+writeFile(t, "rows.json", string(rows)))
}

func TestThePageInChromium(t *testing.T) {
	t.Parallel()
	config := strings.Replace(usualConfig(), "probes: [", `probes: [{function: no_such_function_here}, `, 1)
	e := start(t, setup{config: strings.Replace(config, "test-node", `"<img src=x>"`, 1) + `
events: [{name: first_nap, match: "syscalls:sys_enter_clock_nanosleep", snapshot: true}]
export: {pyroscope: {url: "` + startPyroscope(t).url + `"}}`})
	fresh := start(t, setup{config: "window: 5m\ndefault_probes: false\ndrops: {enabled: false}", mode: "calls"})
	e.waitForStacks(t)
	e.pprof(t, "profile?seconds=4")
	inBrowser(t, "page.test.js", "BUSY="+e.url, "FRESH="+fresh.url)
}
