package interop

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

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

// Sends for three seconds to a loopback socket that nobody reads, then closes it. Returns its port and its loss.
func stallAReader(t *testing.T) (port, lost int) {
	t.Helper()
	address, err := net.ResolveUDPAddr("udp4", freeAddress())
	check(t, err)
	reader, err := net.ListenUDP("udp4", address)
	check(t, err)
	defer reader.Close()
	sender, err := net.Dial("udp4", reader.LocalAddr().String())
	check(t, err)
	defer sender.Close()
	for ; lost < 1500; lost++ {
		_, err := sender.Write(make([]byte, 1000))
		check(t, err)
		time.Sleep(2 * time.Millisecond)
	}
	for check(t, reader.SetReadDeadline(time.Now().Add(2*time.Second))); ; lost-- {
		if _, err := reader.Read(make([]byte, 1000)); err != nil {
			return address.Port, lost
		}
	}
}

func TestThePageTellsWhatHappenedToTheNodeAndWhatIsWrongWithPilotlight(t *testing.T) {
	t.Parallel()
	e := start(t, setup{config: strings.Replace(usualConfig(), "window: 1s", "window: 5s", 1) + `
delays: {enabled: false}
events: [{name: misspelt, match: "syscalls:sys_enter_clock_nanoslep"}]
export: {pyroscope: {url: "http://` + freeAddress() + `"}}`})
	port, lost := stallAReader(t)
	eventually(t, "the incident to end", func() bool {
		var answer struct {
			Incidents []struct {
				Ongoing  bool
				Findings []struct{ Victim struct{ Port int } }
			}
		}
		check(t, json.Unmarshal(e.get(t, "/incidents").body, &answer))
		for _, incident := range answer.Incidents {
			if incident.Findings[0].Victim.Port == port {
				return !incident.Ongoing
			}
		}
		return false
	})
	config := e.command.Args[slices.Index(e.command.Args, "--config")+1]
	check(t, os.WriteFile(config, []byte("windoww: 5s"), 0o600))
	if status := e.request(t, "POST", "/-/reload", nil).status; status != 500 {
		t.Fatalf("a bad reload gave %d", status)
	}
	inBrowser(t, "story.test.js", "URL="+e.url, fmt.Sprint("PID=", e.command.Process.Pid),
		fmt.Sprint("PORT=", port), fmt.Sprint("LOST=", lost))
}
