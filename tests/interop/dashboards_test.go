package interop

import _ "github.com/grafana/grafana-foundation-sdk/go/cog/plugins"
