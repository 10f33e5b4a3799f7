package interop
import (
_ "connectrpc.com/connect"
_ "github.com/google/pprof/profile"
_ "github.com/google/pprof/driver"
_ "github.com/grafana/grafana-foundation-sdk/go/dashboard"
_ "github.com/grafana/grafana-foundation-sdk/go/cog/plugins"
_ "github.com/prometheus/prometheus/model/textparse"
_ "go.opentelemetry.io/collector/receiver/otlpreceiver"
_ "go.opentelemetry.io/collector/receiver/receivertest"
_ "go.opentelemetry.io/collector/consumer/consumertest"
)
