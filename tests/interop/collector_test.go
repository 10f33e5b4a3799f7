package interop

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"go.opentelemetry.io/collector/client"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/pdata/pcommon"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
	"go.opentelemetry.io/collector/receiver/xreceiver"
)

// The config's names of OTLP's transports, by the Collector's.
var protocols = map[string]string{"http": "http/protobuf", "grpc": "grpc"}

// The OpenTelemetry Collector's OTLP receiver, in front of a pipeline that can be made to fail.
type collector struct {
	inbox
	address string
	state   sync.Mutex
	// What the pipeline answers to profiles.
	failure  error
	refusals []time.Time
	// The ends of the windows of which it refused a part.
	incomplete map[time.Time]bool
	headers    client.Metadata
	metrics    []pmetric.Metrics
}

func startCollector(t *testing.T, transport string, settings map[string]any) *collector {
	t.Helper()
	c := &collector{address: freeAddress(), incomplete: map[time.Time]bool{}}
	if settings == nil {
		settings = map[string]any{}
	}
	settings["endpoint"], settings["include_metadata"] = c.address, true
	factory := otlpreceiver.NewFactory().(xreceiver.Factory)
	config, context := factory.CreateDefaultConfig(), context.Background()
	check(t, confmap.NewFromStringMap(map[string]any{"protocols": map[string]any{transport: settings}}).Unmarshal(config))
	profiles, err := xconsumer.NewProfiles(c.takeProfiles)
	check(t, err)
	metrics, err := consumer.NewMetrics(c.takeMetrics)
	check(t, err)
	_, err = factory.CreateProfiles(context, receivertest.NewNopSettings(factory.Type()), config, profiles)
	check(t, err)
	receiver, err := factory.CreateMetrics(context, receivertest.NewNopSettings(factory.Type()), config, metrics)
	check(t, err)
	check(t, receiver.Start(context, componenttest.NewNopHost()))
	t.Cleanup(func() { receiver.Shutdown(context) })
	return c
}

func (c *collector) failWith(failure error) {
	c.state.Lock()
	defer c.state.Unlock()
	c.failure = failure
}

func (c *collector) refused() []time.Time {
	c.state.Lock()
	defer c.state.Unlock()
	return c.refusals
}

func (c *collector) incompleteWindows() int {
	c.state.Lock()
	defer c.state.Unlock()
	return len(c.incomplete)
}

func (c *collector) header(name string) string {
	c.state.Lock()
	defer c.state.Unlock()
	return fmt.Sprint(c.headers.Get(name))
}

func (c *collector) takeMetrics(_ context.Context, metrics pmetric.Metrics) error {
	c.state.Lock()
	defer c.state.Unlock()
	c.metrics = append(c.metrics, metrics)
	return nil
}

// The metrics of the newest push by name, and the attributes of their resource.
func (c *collector) newestMetrics() (found map[string]pmetric.Metric, resource map[string]any) {
	c.state.Lock()
	defer c.state.Unlock()
	found = map[string]pmetric.Metric{}
	if len(c.metrics) == 0 {
		return found, nil
	}
	for _, own := range c.metrics[len(c.metrics)-1].ResourceMetrics().All() {
		resource = own.Resource().Attributes().AsRaw()
		for _, metric := range own.ScopeMetrics().At(0).Metrics().All() {
			found[metric.Name()] = metric
		}
	}
	return found, resource
}

func (c *collector) takeProfiles(context context.Context, profiles pprofile.Profiles) error {
	c.state.Lock()
	defer c.state.Unlock()
	c.headers = client.FromContext(context).Metadata
	if c.failure != nil {
		c.refusals = append(c.refusals, time.Now())
		c.incomplete[decodeAllOTLP(profiles)[0].end] = true
		return c.failure
	}
	c.put(decodeAllOTLP(profiles))
	return nil
}

func decodeAllOTLP(profiles pprofile.Profiles) (taken []delivery) {
	for _, resource := range profiles.ResourceProfiles().All() {
		for _, profile := range resource.ScopeProfiles().At(0).Profiles().All() {
			taken = append(taken, decodeOTLP(profiles.Dictionary(), resource.Resource().Attributes(), profile))
		}
	}
	return taken
}

// Types, values and labels are derived as Pyroscope derives them.
func decodeOTLP(dictionary pprofile.ProfilesDictionary, resource pcommon.Map, profile pprofile.Profile) delivery {
	text := func(index int32) string { return dictionary.StringTable().At(int(index)) }
	pair := func(of pprofile.ValueType) string { return text(of.TypeStrindex()) + ":" + text(of.UnitStrindex()) }
	typeID := text(profile.PeriodType().TypeStrindex()) + ":" + pair(profile.SampleType()) + ":" + pair(profile.PeriodType())
	if typeID == "cpu:samples:count:cpu:nanoseconds" {
		typeID = cpuType
	}
	// Pyroscope names it after its period, which the Waiting dashboard has a variable for.
	if typeID == "waits:delay:nanoseconds:waits:count" {
		typeID = waitsType
	}
	found := stacks{}
	for _, sample := range profile.Samples().All() {
		var names []string
		for _, location := range dictionary.StackTable().At(int(sample.StackIndex())).LocationIndices().All() {
			for _, line := range dictionary.LocationTable().At(int(location)).Lines().All() {
				names = append(names, text(dictionary.FunctionTable().At(int(line.FunctionIndex())).NameStrindex()))
			}
		}
		labels := map[string]string{}
		for name, value := range resource.All() {
			if name == "service.name" {
				name = "service_name"
			}
			labels[name] = value.Str()
		}
		for _, index := range sample.AttributeIndices().All() {
			attribute := dictionary.AttributeTable().At(int(index))
			labels[text(attribute.KeyStrindex())] = attribute.Value().Str()
		}
		found.add(names, labels, sample.Values().At(0)*profile.Period())
	}
	start := profile.Time().AsTime()
	return delivery{typeID, start, start.Add(time.Duration(profile.DurationNano())), found, frameTypes(dictionary)}
}
