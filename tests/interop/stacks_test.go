package interop

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/pprof/profile"
)

const (
	cpuType   = "process_cpu:cpu:nanoseconds:cpu:nanoseconds"
	slowType  = "slow:delay:nanoseconds:slow:count"
	dropsType = "drops:packets:count:drops:count"
	waitsType = "offcpu:delay:nanoseconds:waits:count"
)

var routes = map[string]string{cpuType: "profile", slowType: "slow", dropsType: "drops", waitsType: "offcpu"}

// Values by "root;...;leaf {labels}", whatever format they came in.
type stacks map[string]int64

func (s stacks) add(leafFirst []string, labels map[string]string, value int64) {
	names := slices.Clone(leafFirst)
	slices.Reverse(names)
	s[fmt.Sprint(strings.Join(names, ";"), " ", labels)] += value
}

func (s stacks) total(containing string) (sum int64) {
	for key, value := range s {
		if strings.Contains(key, containing) {
			sum += value
		}
	}
	return sum
}

func functionNames(sample *profile.Sample) (names []string) {
	for _, location := range sample.Location {
		for _, line := range location.Line {
			names = append(names, line.Function.Name)
		}
	}
	return names
}

// The last value of each sample, with `extra` over its labels.
func pprofStacks(parsed *profile.Profile, extra map[string]string) stacks {
	found := stacks{}
	for _, sample := range parsed.Sample {
		labels := map[string]string{}
		for name, values := range sample.Label {
			labels[name] = values[0]
		}
		maps.Copy(labels, extra)
		found.add(functionNames(sample), labels, sample.Value[len(sample.Value)-1])
	}
	return found
}

func (e *exporter) pprof(t *testing.T, path string) *profile.Profile {
	t.Helper()
	parsed, err := profile.ParseData(e.get(t, "/debug/pprof/"+path).body)
	check(t, err)
	return parsed
}

// The profile of exactly the windows from the one that starts at `from` to the one that ends at `until`.
func (e *exporter) windows(t *testing.T, typeID string, from, until time.Time) *profile.Profile {
	t.Helper()
	return e.pprof(t, fmt.Sprintf("%s?from=%.3f&until=%.3f", routes[typeID],
		float64(from.UnixMilli()+5)/1e3, float64(until.UnixMilli()-5)/1e3))
}

func (e *exporter) waitForStacks(t *testing.T) {
	t.Helper()
	for route, function := range map[string]string{"profile": "apply_discounts", "slow": "save_order", "drops": "reason:NO_SOCKET", "offcpu": "save_order"} {
		eventually(t, function+" in "+route, func() bool {
			return pprofStacks(e.pprof(t, route+"?since=1h"), nil).total(function) > 0
		})
	}
}

// One profile as a back end decoded it.
type delivery struct {
	typeID     string
	start, end time.Time
	stacks     stacks
	// Only OTLP has them.
	frameTypes map[string]string
}

// What a back end has taken, in order of arrival.
type inbox struct {
	lock       sync.Mutex
	deliveries []delivery
}

func (i *inbox) put(taken []delivery) {
	i.lock.Lock()
	defer i.lock.Unlock()
	i.deliveries = append(i.deliveries, taken...)
}

func (i *inbox) ofType(typeID string) (found []delivery) {
	i.lock.Lock()
	defer i.lock.Unlock()
	for _, one := range i.deliveries {
		if one.typeID == typeID {
			found = append(found, one)
		}
	}
	return found
}

// The deliveries of the windows that are known to be whole, since a later one has begun to arrive.
func (i *inbox) settled(typeID string) []delivery {
	all := i.ofType(typeID)
	if len(all) == 0 {
		return nil
	}
	last := all[len(all)-1].end
	return slices.DeleteFunc(all, func(one delivery) bool { return one.end.Equal(last) })
}

func (i *inbox) waitForWindowAfter(t *testing.T, moment time.Time) {
	t.Helper()
	for typeID := range routes {
		eventually(t, "a newer window of "+typeID, func() bool {
			return slices.ContainsFunc(i.settled(typeID), func(one delivery) bool { return one.start.After(moment) })
		})
	}
}

// Fails unless the back end holds the exporter's whole history up to some window, in order: a window
// that was lost or repeated changes the totals.
func (i *inbox) assertEqualsHistory(t *testing.T, e *exporter, typeID string, labels map[string]string) {
	t.Helper()
	taken, got := i.settled(typeID), stacks{}
	if !slices.IsSortedFunc(taken, func(a, b delivery) int { return a.end.Compare(b.end) }) {
		t.Errorf("%s: windows arrived out of order", typeID)
	}
	for _, one := range taken {
		for key, value := range one.stacks {
			got[key] += value
		}
	}
	want := pprofStacks(e.windows(t, typeID, time.Unix(1, 0), taken[len(taken)-1].end), labels)
	if len(want) == 0 || !maps.Equal(got, want) {
		t.Errorf("%s: the back end has\n%.3000s\nbut pprof has\n%.3000s", typeID, fmt.Sprint(got), fmt.Sprint(want))
	}
}
