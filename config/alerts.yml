# Prometheus rules for pilotlight. docs/runbooks.md has a section for each alert.
# Tested by `promtool test rules config/alerts_test.yml`.
groups:
  - name: pilotlight-receive
    rules:
      # `unless` lets the alert fire on the floor alone when there is no denominator.
      - alert: PilotlightNodeRxDrops
        expr: |
          sum by (cluster, job, instance, node) (rate(pilotlight_packet_drops_total{direction="rx", class="loss"}[2m])) > 10
          unless
            sum by (cluster, job, instance, node) (rate(pilotlight_packet_drops_total{direction="rx", class="loss"}[2m]))
          / sum by (cluster, job, instance, node) (rate(pilotlight_rx_offered_packets_total{uplink="true"}[2m]))
          <= 0.001
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.node $labels.instance }} loses {{ $value | humanize }} received packets a second
            {{- with printf `topk(1, sum by (reason, interface, netns, namespace, pod) (rate(pilotlight_packet_drops_total{instance=%q, direction="rx", class="loss", reason!=""}[2m])) > 0)` $labels.instance | query -}}
            {{ with first . }}, most to {{ .Labels.reason }}
            {{- with .Labels.interface }} on {{ . }}{{ end }}
            {{- if .Labels.pod }} of pod {{ .Labels.namespace }}/{{ .Labels.pod }}
            {{- else if and .Labels.netns (ne .Labels.netns "host") }} in netns {{ .Labels.netns }}{{ end }}
            {{- end }}{{ end }}
          runbook: docs/runbooks.md#pilotlightnoderxdrops
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/drops?since=10m&class=loss&format=svg

      - alert: PilotlightPodRxDrops
        expr: |
          sum by (cluster, job, instance, node, namespace, pod) (rate(pilotlight_packet_drops_total{direction="rx", class="loss", pod!=""}[2m])) > 10
          unless
            sum by (cluster, job, instance, node, namespace, pod) (rate(pilotlight_packet_drops_total{direction="rx", class="loss", pod!=""}[2m]))
          / sum by (cluster, job, instance, node, namespace, pod) (rate(pilotlight_rx_offered_packets_total{pod!=""}[2m]))
          <= 0.001
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Pod {{ $labels.namespace }}/{{ $labels.pod }} loses {{ $value | humanize }} received packets a second
            {{- with printf `topk(1, rate(pilotlight_socket_drops_total{instance=%q, namespace=%q, pod=%q, comm!=""}[2m]) > 0)` $labels.instance $labels.namespace $labels.pod | query -}}
            {{ with first . }}, at {{ .Labels.protocol }}{{ with .Labels.port }}:{{ . }}{{ end }} of {{ .Labels.comm }}{{ end }}
            {{- end }}
            {{- with printf `topk(1, sum by (reason) (rate(pilotlight_packet_drops_total{instance=%q, namespace=%q, pod=%q, direction="rx", class="loss"}[2m])))` $labels.instance $labels.namespace $labels.pod | query -}}
            , most to {{ first . | label "reason" }}
            {{- end }}
          runbook: docs/runbooks.md#pilotlightpodrxdrops
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/drops?since=10m&pod={{ $labels.pod }}&format=svg

      - alert: PilotlightBacklogOverflow
        expr: |
          sum by (cluster, job, instance, node) (rate(pilotlight_packet_drops_total{stage="backlog", class="loss", reason!~"VETH_RING_FULL|TUNNEL_BACKLOG"}[2m])) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            A CPU's receive backlog on {{ or $labels.node $labels.instance }} overflows by
            {{ $value | humanize }} packets a second
          runbook: docs/runbooks.md#pilotlightbacklogoverflow
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html

      # The second line serves a Prometheus that keeps native histograms only.
      - alert: PilotlightNetRxActionSlow
        expr: |
          (
               histogram_quantile(0.99, sum by (cluster, job, instance, node, le) (rate(pilotlight_probe_duration_seconds_bucket{probe="net_rx_action"}[2m])))
            or histogram_quantile(0.99, sum by (cluster, job, instance, node) (rate(pilotlight_probe_duration_seconds{probe="net_rx_action"}[2m])))
          ) > 0.004
          and
          sum by (cluster, job, instance, node) (rate(pilotlight_probe_calls_total{probe="net_rx_action"}[2m])) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            One call of net_rx_action in a hundred on {{ or $labels.node $labels.instance }} takes over
            {{ $value | humanizeDuration }}
          runbook: docs/runbooks.md#pilotlightnetrxactionslow
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/slow?since=10m&probe=net_rx_action&format=svg

      - alert: PilotlightReceiveCoreSaturated
        expr: |
          sum by (cluster, job, instance, node, cpu) (rate(pilotlight_net_rx_busy_seconds_total[2m])) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            CPU {{ $labels.cpu }} of {{ or $labels.node $labels.instance }} spends
            {{ $value | humanizePercentage }} of its time receiving packets
          runbook: docs/runbooks.md#pilotlightreceivecoresaturated
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/profile?since=10m&context=softirq&format=svg

  - name: pilotlight-losses
    rules:
      # One pod's loss, or else that of the whole node. What a shaper drops or delays on purpose is left out.
      - alert: PilotlightHeavyPacketLoss
        expr: |
          sum by (cluster, job, instance, node, namespace, pod) (rate(pilotlight_packet_drops_total{class="loss", reason!~"QDISC_.*|FQ_.*|NIC_ALLOWANCE_(BW_.*|PPS)"}[2m])) > 10000
          or on (cluster, job, instance, node)
          sum by (cluster, job, instance, node) (rate(pilotlight_packet_drops_total{class="loss", reason!~"QDISC_.*|FQ_.*|NIC_ALLOWANCE_(BW_.*|PPS)"}[2m])) > 10000
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ if $labels.pod }}Pod {{ $labels.namespace }}/{{ $labels.pod }}{{ else }}{{ or $labels.node $labels.instance }}{{ end }}
            loses {{ $value | humanize }} packets a second
            {{- $own := printf `instance=%q, namespace=~%q, pod=~%q` $labels.instance (or $labels.namespace ".*") (or $labels.pod ".*") -}}
            {{- with printf `topk(1, rate(pilotlight_socket_drops_total{%s, comm!=""}[2m]) > 5000)` $own | query -}}
            {{ with first . }}, at {{ .Labels.protocol }}{{ with .Labels.port }}:{{ . }}{{ end }} of {{ .Labels.comm }}{{ end }}
            {{- end }}
            {{- with printf `topk(1, sum by (reason, interface, netns, namespace, pod) (rate(pilotlight_packet_drops_total{%s, class="loss", reason!~"|QDISC_.*|FQ_.*|NIC_ALLOWANCE_(BW_.*|PPS)"}[2m])) > 0)` $own | query -}}
            {{ with first . }}, most to {{ .Labels.reason }}
            {{- with .Labels.interface }} on {{ . }}{{ end }}
            {{- if $labels.pod }}
            {{- else if .Labels.pod }} of pod {{ .Labels.namespace }}/{{ .Labels.pod }}
            {{- else if and .Labels.netns (ne .Labels.netns "host") }} in netns {{ .Labels.netns }}{{ end }}
            {{- end }}{{ end }}
          runbook: docs/runbooks.md#pilotlightheavypacketloss
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/drops?since=10m&class=loss{{ with $labels.pod }}&pod={{ . }}{{ end }}&format=svg

      - alert: PilotlightConntrackDrops
        expr: |
          sum by (cluster, job, instance, node, reason) (rate(pilotlight_packet_drops_total{class="loss", reason=~"CONNTRACK_.*"}[2m])) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Conntrack on {{ or $labels.node $labels.instance }} drops {{ $value | humanize }} packets a second
            ({{ $labels.reason }})
          runbook: docs/runbooks.md#pilotlightconntrackdrops
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/drops?since=10m&reason={{ $labels.reason }}&format=svg

      - alert: PilotlightConntrackNearlyFull
        expr: |
          max by (cluster, job, instance, node) (pilotlight_conntrack_entries / (pilotlight_conntrack_limit > 0)) > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            A conntrack table on {{ or $labels.node $labels.instance }} is {{ $value | humanizePercentage }} full
          runbook: docs/runbooks.md#pilotlightconntracknearlyfull
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html

      # A qdisc slows TCP down by dropping some of its packets, so the floor is high.
      - alert: PilotlightQdiscDrops
        expr: |
          sum by (cluster, job, instance, node, netns, namespace, pod, interface) (rate(pilotlight_packet_drops_total{class="loss", reason=~"QDISC_.*|FQ_.*"}[2m])) > 2000
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ if $labels.pod }}Pod {{ $labels.namespace }}/{{ $labels.pod }}{{ else }}{{ or $labels.node $labels.instance }}{{ end }}
            loses {{ $value | humanize }} packets a second in the qdisc of {{ $labels.interface }}
            {{- if and $labels.netns (ne $labels.netns "host") (not $labels.pod) }} in netns {{ $labels.netns }}{{ end }}
          runbook: docs/runbooks.md#pilotlightqdiscdrops
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/drops?since=10m&interface={{ $labels.interface | urlquery }}&direction=tx&format=svg

      - alert: PilotlightNeighbourDrops
        expr: |
          sum by (cluster, job, instance, node, reason) (rate(pilotlight_packet_drops_total{class="loss", reason=~"NEIGH_.*"}[2m])) > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.node $labels.instance }} loses {{ $value | humanize }} packets a second for want of a
            neighbour entry ({{ $labels.reason }})
          runbook: docs/runbooks.md#pilotlightneighbourdrops
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/drops?since=10m&reason={{ $labels.reason }}&format=svg

      # A mismatch tells the sender nothing. The others also come from path MTU discovery, which is normal.
      - alert: PilotlightMtuDrops
        expr: |
          sum by (cluster, job, instance, node, netns, namespace, pod, interface, reason) (rate(pilotlight_packet_drops_total{class="loss", reason="MTU_MISMATCH"}[2m])) > 1
          or
          sum by (cluster, job, instance, node, netns, namespace, pod, interface, reason) (rate(pilotlight_packet_drops_total{class="loss", reason=~"PKT_TOO_BIG|FRAG.*"}[2m])) > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ if $labels.pod }}Pod {{ $labels.namespace }}/{{ $labels.pod }}{{ else }}{{ or $labels.node $labels.instance }}{{ end }}
            loses {{ $value | humanize }} packets a second to their size{{ with $labels.interface }} on {{ . }}{{ end }}
            {{- if and $labels.netns (ne $labels.netns "host") (not $labels.pod) }} in netns {{ $labels.netns }}{{ end }}
            ({{ $labels.reason }})
          runbook: docs/runbooks.md#pilotlightmtudrops
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/drops?since=10m&reason={{ $labels.reason }}&format=svg

      # The losses that no other rule covers.
      - alert: PilotlightTxDrops
        expr: |
          sum by (cluster, job, instance, node, reason) (rate(pilotlight_packet_drops_total{class="loss", direction!="rx", reason!~"QDISC_.*|FQ_.*|NEIGH_.*|CONNTRACK_.*|MTU_MISMATCH|PKT_TOO_BIG|FRAG.*"}[2m])) > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.node $labels.instance }} loses {{ $value | humanize }} outgoing packets a second
            {{- with $labels.reason }} ({{ . }}){{ end }}
          runbook: docs/runbooks.md#pilotlighttxdrops
          dashboard: /d/pilotlight-receive?var-instance={{ $labels.instance | urlquery }}
          explain: http://{{ $labels.instance }}/explain?from={{ query "clamp_min(vector(time() - 900), 0)" | first | value | printf "%.0f" }}&format=html
          stacks: http://{{ $labels.instance }}/debug/pprof/drops?since=10m&class=loss&reason={{ $labels.reason }}&format=svg

  # While one of these fires, the silence of the alerts above proves nothing.
  - name: pilotlight-blind
    rules:
      - alert: PilotlightAbsent
        expr: |
          up{job=~".*pilotlight.*"} == 0 or absent(up{job=~".*pilotlight.*"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ with or $labels.node $labels.instance }}pilotlight on {{ . }} does not answer
            {{- else }}No pilotlight is scraped{{ end }}
          runbook: docs/runbooks.md#pilotlightabsent
          dashboard: /d/pilotlight-health

      - alert: PilotlightProbeDown
        expr: |
          max by (cluster, job, instance, node, probe) (pilotlight_probe_up) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Probe {{ $labels.probe }} is not attached on {{ or $labels.node $labels.instance }}
          runbook: docs/runbooks.md#pilotlightprobedown
          dashboard: /d/pilotlight-probes?var-instance={{ $labels.instance | urlquery }}

      - alert: PilotlightDropsDown
        expr: |
          max by (cluster, job, instance, node, part) (pilotlight_drops_up) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The drop collector's {{ $labels.part }} part failed on {{ or $labels.node $labels.instance }}
          runbook: docs/runbooks.md#pilotlightdropsdown
          dashboard: /d/pilotlight-health?var-instance={{ $labels.instance | urlquery }}

      # Routine, and so left out: calls that throw, calls in flight when the budget detaches a
      # probe, samples that the kernel skips, and files without symbols.
      - alert: PilotlightLosingData
        expr: |
          sum by (cluster, job, instance, node, source, reason) (rate(pilotlight_lost_total{reason!~"never_returned|detached|skipped", source!="symbols"}[2m])) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            pilotlight on {{ or $labels.node $labels.instance }} keeps losing data of {{ $labels.source }}
            ({{ $labels.reason }})
          runbook: docs/runbooks.md#pilotlightlosingdata
          dashboard: /d/pilotlight-health?var-instance={{ $labels.instance | urlquery }}

      - alert: PilotlightSinkBehind
        expr: |
          max by (cluster, job, instance, node, sink) (pilotlight_sink_behind_windows) > 30
          or
          time() - max by (cluster, job, instance, node, sink) (pilotlight_sink_last_success_timestamp_seconds) > 300
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Pushes to {{ $labels.sink }} from {{ or $labels.node $labels.instance }} fail or fall behind
          runbook: docs/runbooks.md#pilotlightsinkbehind
          dashboard: /d/pilotlight-health?var-instance={{ $labels.instance | urlquery }}

      # The second part is for a window that was lost before the counter's first scrape.
      - alert: PilotlightSinkLostWindows
        expr: |
          sum by (cluster, job, instance, node, source, reason) (
            increase(pilotlight_lost_total{source=~"pyroscope|otlp_profiles"}[15m]) > 0
            or
            pilotlight_lost_total{source=~"pyroscope|otlp_profiles"} > 0
              and on (job, instance) time() - process_start_time_seconds < 900
          )
        labels:
          severity: warning
        annotations:
          summary: >-
            Profiles of {{ or $labels.node $labels.instance }} did not reach {{ $labels.source }}
            ({{ $labels.reason }})
          runbook: docs/runbooks.md#pilotlightsinklostwindows
          dashboard: /d/pilotlight-health?var-instance={{ $labels.instance | urlquery }}

      - alert: PilotlightReloadFailed
        expr: |
          max by (cluster, job, instance, node) (pilotlight_config_last_reload_successful) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: pilotlight on {{ or $labels.node $labels.instance }} refused its new config and runs the old one
          runbook: docs/runbooks.md#pilotlightreloadfailed
          dashboard: /d/pilotlight-health?var-instance={{ $labels.instance | urlquery }}

      - alert: PilotlightStorageDown
        expr: |
          max by (cluster, job, instance, node) (pilotlight_storage_up) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: pilotlight on {{ or $labels.node $labels.instance }} cannot write to its data folder, so a restart would lose its history
          runbook: docs/runbooks.md#pilotlightstoragedown
          dashboard: /d/pilotlight-health?var-instance={{ $labels.instance | urlquery }}
