package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"
)

// Runs a test for each way of pushing to Pyroscope, with the `export` section and the label of its sink.
func forEachProtocol(t *testing.T, test func(t *testing.T, p *pyroscope, export, sink string)) {
	t.Parallel()
	for name, protocol := range pushProtocols {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := startPyroscope(t)
			test(t, p, fmt.Sprintf(protocol.config, p.url, ""), fmt.Sprintf("%q", protocol.sink))
		})
	}
}

func (p *pyroscope) assertNothingIsLost(t *testing.T, e *exporter, sink string) {
	t.Helper()
	p.waitForWindowAfter(t, time.Now())
	for typeID := range routes {
		p.assertEqualsHistory(t, e, typeID, nil)
	}
	if lost := e.metric(t, "pilotlight_lost_total", "source="+sink); lost != 0 {
		t.Errorf("%v windows counted as lost", lost)
	}
}

func TestAWindowThatIsSplitArrivesWhole(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, p *pyroscope, export, _ string) {
		config := strings.Replace(usualConfig(), "frequency: 199", "frequency: 1999", 1) + export
		e := start(t, setup{config: strings.Replace(config, "window: 1s", "window: 10m", 1), mode: "tree"})
		eventually(t, "a large window", func() bool { return e.metric(t, "pilotlight_cpu_samples_total") > 7000 })
		// A shorter window closes the open one.
		check(t, os.WriteFile(e.command.Args[len(e.command.Args)-1], []byte(config), 0o600))
		check(t, e.command.Process.Signal(syscall.SIGHUP))
		eventually(t, "the window", func() bool { return len(p.settled(cpuType)) > 0 })
		check(t, e.shop.command.Process.Signal(syscall.SIGSTOP))

		first := p.settled(cpuType)[0]
		if size := len(e.windows(t, cpuType, first.start, first.end).Sample); size <= 4000 {
			t.Fatalf("a window of only %d stacks", size)
		}
		p.assertEqualsHistory(t, e, cpuType, nil)
	})
}

func TestARestartOfTheBackEndLosesNoWindow(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, p *pyroscope, export, sink string) {
		e := start(t, setup{config: usualConfig() + export})
		p.waitForWindowAfter(t, time.Time{})
		p.restarting.Store(true)
		eventually(t, "more tries than a request gets that is at fault itself", func() bool {
			return p.mostRefusals() > 5 || e.metric(t, "pilotlight_lost_total", "source="+sink) > 0
		})
		p.restarting.Store(false)
		p.assertNothingIsLost(t, e, sink)
	})
}

func TestARateLimitNeitherLosesNorMultipliesSamples(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, p *pyroscope, export, sink string) {
		p.limited.Store(true)
		e := start(t, setup{config: usualConfig() + export})
		eventually(t, "five refusals", func() bool { return p.judged.Load() >= 15 })
		p.limited.Store(false)
		p.assertNothingIsLost(t, e, sink)
	})
}

func TestMetricsThatPyroscopeDoesNotTakeAreAFailureOnlyIfTheyWereAskedFor(t *testing.T) {
	t.Parallel()
	for _, protocol := range []string{"http", "grpc"} {
		for more, isAskedFor := range map[string]bool{"": false, "metrics: true": true, "profiles: false": true} {
			t.Run(protocol+" "+more, func(t *testing.T) {
				t.Parallel()
				export := fmt.Sprintf(pushProtocols[protocol].config, startPyroscope(t).url, "metrics_interval: 1s, "+more)
				e := start(t, setup{config: usualConfig() + export})
				const sink = `sink="otlp_metrics"`
				eventually(t, "a push", func() bool { return e.metric(t, "pilotlight_sink_requests_total", sink) > 0 })

				var status struct {
					Sinks []struct {
						Error  *string
						Paused bool
					}
				}
				check(t, json.Unmarshal(e.get(t, "/status").body, &status))
				own := status.Sinks[len(status.Sinks)-1]
				for sign, isShown := range map[string]bool{
					"an error":  own.Error != nil,
					"no pause":  !own.Paused,
					"a failure": e.metric(t, "pilotlight_sink_failures_total", sink) > 0,
					// Its age is what PilotlightSinkBehind looks at.
					"a last success": strings.Contains(string(e.get(t, "/metrics").body), "success_timestamp_seconds{"+sink),
				} {
					if isShown != isAskedFor {
						t.Errorf("%s: %v", sign, isShown)
					}
				}
			})
		}
	}
}
