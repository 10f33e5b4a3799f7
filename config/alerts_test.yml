# promtool test rules config/alerts_test.yml
# Series have a point each minute, so a step of 6000 is 100 a second.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: sustained loss fires after five minutes, and names the top reason and the victim
    interval: 1m
    input_series:
      - series: pilotlight_packet_drops_total{instance="a:9947", node="a", reason="CPU_BACKLOG", direction="rx", stage="backlog", class="loss", netns="host", interface="eth0"}
        values: 0+1200x20
      - series: pilotlight_packet_drops_total{instance="a:9947", node="a", reason="SOCKET_RCVBUFF", direction="rx", stage="socket", class="loss", netns="7", interface="eth0", namespace="dns", pod="cache-0"}
        values: 0+6000x20
      - series: pilotlight_packet_drops_total{instance="a:9947", node="a", reason="NO_SOCKET", direction="rx", stage="stack", class="benign", netns="host", interface="eth0"}
        values: 0+60000x20
      - series: pilotlight_rx_offered_packets_total{instance="a:9947", node="a", uplink="true", netns="host", interface="eth0"}
        values: 0+6000000x20
      # The same packets again, which would dilute the ratio below the threshold.
      - series: pilotlight_rx_offered_packets_total{instance="a:9947", node="a", uplink="false", netns="7", interface="eth0", namespace="dns", pod="cache-0"}
        values: 0+3000000x20
    alert_rule_test:
      - {eval_time: 5m, alertname: PilotlightNodeRxDrops}
      - eval_time: 7m
        alertname: PilotlightNodeRxDrops
        exp_alerts:
          - exp_labels: {instance: "a:9947", node: a, severity: warning}
            exp_annotations:
              summary: a loses 120 received packets a second, most to SOCKET_RCVBUFF on eth0 of pod dns/cache-0
              runbook: docs/runbooks.md#pilotlightnoderxdrops
              dashboard: /d/pilotlight-receive?var-instance=a%3A9947
              explain: http://a:9947/explain?from=0&format=html
              stacks: http://a:9947/debug/pprof/drops?since=10m&class=loss&format=svg
      - eval_time: 7m
        alertname: PilotlightPodRxDrops
        exp_alerts:
          - exp_labels: {instance: "a:9947", node: a, namespace: dns, pod: cache-0, severity: warning}
            exp_annotations:
              summary: Pod dns/cache-0 loses 100 received packets a second, most to SOCKET_RCVBUFF
              runbook: docs/runbooks.md#pilotlightpodrxdrops
              dashboard: /d/pilotlight-receive?var-instance=a%3A9947
              explain: http://a:9947/explain?from=0&format=html
              stacks: http://a:9947/debug/pprof/drops?since=10m&pod=cache-0&format=svg
      - eval_time: 7m
        alertname: PilotlightBacklogOverflow
        exp_alerts:
          - exp_labels: {instance: "a:9947", node: a, severity: warning}
            exp_annotations:
              summary: A CPU's receive backlog on a overflows by 20 packets a second
              runbook: docs/runbooks.md#pilotlightbacklogoverflow
              dashboard: /d/pilotlight-receive?var-instance=a%3A9947
              explain: http://a:9947/explain?from=0&format=html

  - name: loss fires without a denominator, and when it has folded into overflow
    interval: 1m
    input_series:
      - series: pilotlight_packet_drops_total{instance="b", overflow="true", direction="rx", class="loss"}
        values: 0+6000x20
    alert_rule_test:
      - eval_time: 7m
        alertname: PilotlightNodeRxDrops
        exp_alerts:
          - exp_labels: {instance: b, severity: warning}
            exp_annotations:
              summary: b loses 100 received packets a second
              runbook: docs/runbooks.md#pilotlightnoderxdrops
              dashboard: /d/pilotlight-receive?var-instance=b
              explain: http://b/explain?from=0&format=html
              stacks: http://b/debug/pprof/drops?since=10m&class=loss&format=svg

  - name: each kind of loss that is not at a receive queue has an alert of its own
    interval: 1m
    input_series:
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="CONNTRACK_FULL", direction="tx"}
        values: 0+600000x30
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="QDISC_DROP", direction="tx", interface="veth1", namespace="dns", pod="cache-0"}
        values: 0+600000x30
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="NEIGH_CREATEFAIL", direction="tx"}
        values: 0+600000x30
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="MTU_MISMATCH", direction="tx", interface="veth1"}
        values: 0+120x30
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="IP_OUTNOROUTES", direction="tx"}
        values: 0+1200x30
      - {series: 'pilotlight_conntrack_entries{instance="a"}', values: 90x30}
      - {series: 'pilotlight_conntrack_limit{instance="a"}', values: 100x30}
    alert_rule_test:
      - eval_time: 7m
        alertname: PilotlightConntrackDrops
        exp_alerts:
          - exp_labels: {instance: a, reason: CONNTRACK_FULL, severity: warning}
            exp_annotations:
              summary: Conntrack on a drops 10k packets a second (CONNTRACK_FULL)
              runbook: docs/runbooks.md#pilotlightconntrackdrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&reason=CONNTRACK_FULL&format=svg
      - eval_time: 7m
        alertname: PilotlightConntrackNearlyFull
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A conntrack table on a is 90% full
              runbook: docs/runbooks.md#pilotlightconntracknearlyfull
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
      - eval_time: 7m
        alertname: PilotlightQdiscDrops
        exp_alerts:
          - exp_labels: {instance: a, namespace: dns, pod: cache-0, interface: veth1, severity: warning}
            exp_annotations:
              summary: Pod dns/cache-0 loses 10k packets a second in the qdisc of veth1
              runbook: docs/runbooks.md#pilotlightqdiscdrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&interface=veth1&direction=tx&format=svg
      - eval_time: 7m
        alertname: PilotlightNeighbourDrops
        exp_alerts:
          - exp_labels: {instance: a, reason: NEIGH_CREATEFAIL, severity: warning}
            exp_annotations:
              summary: a loses 10k packets a second for want of a neighbour entry (NEIGH_CREATEFAIL)
              runbook: docs/runbooks.md#pilotlightneighbourdrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&reason=NEIGH_CREATEFAIL&format=svg
      - eval_time: 7m
        alertname: PilotlightMtuDrops
        exp_alerts:
          - exp_labels: {instance: a, reason: MTU_MISMATCH, interface: veth1, severity: warning}
            exp_annotations:
              summary: a loses 2 packets a second to their size on veth1 (MTU_MISMATCH)
              runbook: docs/runbooks.md#pilotlightmtudrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&reason=MTU_MISMATCH&format=svg
      - eval_time: 7m
        alertname: PilotlightTxDrops
        exp_alerts:
          - exp_labels: {instance: a, reason: IP_OUTNOROUTES, severity: warning}
            exp_annotations:
              summary: a loses 20 outgoing packets a second (IP_OUTNOROUTES)
              runbook: docs/runbooks.md#pilotlighttxdrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&class=loss&reason=IP_OUTNOROUTES&format=svg

  - name: three minutes of heavy loss in one pod are critical after two, and the pod's alert names the socket
    interval: 1m
    input_series:
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="SOCKET_RCVBUFF", direction="rx", namespace="dns", pod="cache-0"}
        values: 0 0+3000000x3 9006000+6000x10
      - series: pilotlight_socket_drops_total{instance="a", namespace="dns", pod="cache-0", protocol="udp", port="53", comm="dnsmasq"}
        values: 0 0+3000000x3 9006000+6000x10
    alert_rule_test:
      - eval_time: 3m
        alertname: PilotlightHeavyPacketLoss
        exp_alerts:
          - exp_labels: {instance: a, namespace: dns, pod: cache-0, severity: critical}
            exp_annotations:
              summary: Pod dns/cache-0 loses 50k packets a second, at udp:53 of dnsmasq, most to SOCKET_RCVBUFF
              runbook: docs/runbooks.md#pilotlightheavypacketloss
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&class=loss&pod=cache-0&format=svg
      - {eval_time: 7m, alertname: PilotlightHeavyPacketLoss}
      - eval_time: 9m
        alertname: PilotlightPodRxDrops
        exp_alerts:
          - exp_labels: {instance: a, namespace: dns, pod: cache-0, severity: warning}
            exp_annotations:
              summary: Pod dns/cache-0 loses 100 received packets a second, at udp:53 of dnsmasq, most to SOCKET_RCVBUFF
              runbook: docs/runbooks.md#pilotlightpodrxdrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&pod=cache-0&format=svg

  - name: heavy loss that is spread over pods is the node's
    interval: 1m
    input_series:
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="SOCKET_RCVBUFF", direction="rx", pod="p"}
        values: 0+480000x5
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="SOCKET_RCVBUFF", direction="rx", namespace="n", pod="q"}
        values: 0+540000x5
    alert_rule_test:
      - eval_time: 3m
        alertname: PilotlightHeavyPacketLoss
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: a loses 17k packets a second, most to SOCKET_RCVBUFF of pod n/q
              runbook: docs/runbooks.md#pilotlightheavypacketloss
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&class=loss&format=svg

  - name: without pods, the alerts name the network namespace
    interval: 1m
    input_series:
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="MTU_MISMATCH", direction="tx", netns="blue", interface="eth0"}
        values: 0+1200000x9
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="QDISC_DROP", direction="tx", netns="red", interface="eth0"}
        values: 0+1800000x9
      - series: pilotlight_packet_drops_total{instance="a", class="loss", reason="QDISC_DROP", direction="tx", netns="host", interface="eth0"}
        values: 0+600000x9
    alert_rule_test:
      - eval_time: 7m
        alertname: PilotlightHeavyPacketLoss
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: a loses 20k packets a second, most to MTU_MISMATCH on eth0 in netns blue
              runbook: docs/runbooks.md#pilotlightheavypacketloss
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&class=loss&format=svg
      - eval_time: 7m
        alertname: PilotlightMtuDrops
        exp_alerts:
          - exp_labels: {instance: a, reason: MTU_MISMATCH, netns: blue, interface: eth0, severity: warning}
            exp_annotations:
              summary: a loses 20k packets a second to their size on eth0 in netns blue (MTU_MISMATCH)
              runbook: docs/runbooks.md#pilotlightmtudrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&reason=MTU_MISMATCH&format=svg
      - eval_time: 7m
        alertname: PilotlightQdiscDrops
        exp_alerts:
          - exp_labels: {instance: a, netns: red, interface: eth0, severity: warning}
            exp_annotations:
              summary: a loses 30k packets a second in the qdisc of eth0 in netns red
              runbook: docs/runbooks.md#pilotlightqdiscdrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&interface=eth0&direction=tx&format=svg
          - exp_labels: {instance: a, netns: host, interface: eth0, severity: warning}
            exp_annotations:
              summary: a loses 10k packets a second in the qdisc of eth0
              runbook: docs/runbooks.md#pilotlightqdiscdrops
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/drops?since=10m&interface=eth0&direction=tx&format=svg

  - name: noise fires nothing
    interval: 1m
    input_series:
      - series: up{job="pilotlight", instance="noise"}
        values: 1 1 0 0 1x26
      # Many drops, none of them a loss of received packets.
      - series: pilotlight_packet_drops_total{instance="noise", reason="OTHERHOST", direction="rx", class="benign", pod="p"}
        values: 0+60000x30
      - series: pilotlight_packet_drops_total{instance="noise", reason="NETFILTER_DROP", direction="rx", class="policy", pod="p"}
        values: 0+60000x30
      - series: pilotlight_packet_drops_total{instance="noise", reason="QDISC_DROP", direction="tx", class="loss", pod="p"}
        values: 0+60000x30
      # Path MTU discovery, a peer that has just gone, and a table with room.
      - series: pilotlight_packet_drops_total{instance="noise", reason="PKT_TOO_BIG", direction="rx", class="loss"}
        values: 0+300x30
      - series: pilotlight_packet_drops_total{instance="noise", reason="NEIGH_FAILED", direction="tx", class="loss"}
        values: 0+300x30
      - {series: 'pilotlight_conntrack_entries{instance="noise"}', values: 70x30}
      - {series: 'pilotlight_conntrack_limit{instance="noise"}', values: 100x30}
      # Half of an idle node's packets: under the floor.
      - series: pilotlight_packet_drops_total{instance="idle", reason="SOCKET_RCVBUFF", direction="rx", class="loss", pod="p"}
        values: 0+300x30
      - series: pilotlight_rx_offered_packets_total{instance="idle", uplink="true", pod="p"}
        values: 0+600x30
      # 100 of a busy node's million: under the ratio.
      - series: pilotlight_packet_drops_total{instance="busy", reason="SOCKET_RCVBUFF", direction="rx", class="loss", pod="p"}
        values: 0+6000x30
      - series: pilotlight_rx_offered_packets_total{instance="busy", uplink="true", pod="p"}
        values: 0+60000000x30
      # A burst of two minutes, and later a restart.
      - series: pilotlight_packet_drops_total{instance="burst", reason="CPU_BACKLOG", direction="rx", stage="backlog", class="loss"}
        values: 0 0 500000 1000000x10 0x15
      # Slow calls, but one a second; and many calls, of which one in 200 is slow.
      - series: pilotlight_probe_duration_seconds_bucket{instance="idle", probe="net_rx_action", le="0.0078125"}
        values: 0x30
      - series: pilotlight_probe_duration_seconds_bucket{instance="idle", probe="net_rx_action", le="+Inf"}
        values: 0+60x30
      - series: pilotlight_probe_calls_total{instance="idle", probe="net_rx_action"}
        values: 0+60x30
      - series: pilotlight_probe_duration_seconds_bucket{instance="busy", probe="net_rx_action", le="0.0009765625"}
        values: 0+59700x30
      - series: pilotlight_probe_duration_seconds_bucket{instance="busy", probe="net_rx_action", le="0.0078125"}
        values: 0+60000x30
      - series: pilotlight_probe_duration_seconds_bucket{instance="busy", probe="net_rx_action", le="+Inf"}
        values: 0+60000x30
      - series: pilotlight_probe_calls_total{instance="busy", probe="net_rx_action"}
        values: 0+60000x30
      - series: pilotlight_net_rx_busy_seconds_total{instance="busy", cpu="0"}
        values: 0+45x30
      # A module that loads late, a hiccup, exceptions, a back end's short outage, a mended typo.
      - series: pilotlight_probe_up{instance="noise", probe="nfsd4_open"}
        values: 0x5 1x24
      - series: pilotlight_lost_total{instance="noise", source="cpu", reason="ring_full"}
        values: 0 0 9000+6x28
      - series: pilotlight_lost_total{instance="noise", source="probes", reason="never_returned"}
        values: 0+6000x30
      - series: pilotlight_lost_total{instance="noise", source="cpu", reason="skipped"}
        values: 0+600x30
      - series: pilotlight_sink_behind_windows{instance="noise", sink="pyroscope"}
        values: 0+6x8 0x21
      - series: pilotlight_sink_last_success_timestamp_seconds{instance="noise", sink="pyroscope"}
        values: 0x8 540+60x21
      - series: pilotlight_config_last_reload_successful{instance="noise"}
        values: 1 0x4 1x24
    promql_expr_test:
      - {eval_time: 30m, expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', exp_samples: []}

  - name: slow receive work and a saturated core fire
    interval: 1m
    input_series:
      - series: pilotlight_probe_duration_seconds_bucket{instance="a", probe="net_rx_action", le="0.00390625"}
        values: 0+5880x20
      - series: pilotlight_probe_duration_seconds_bucket{instance="a", probe="net_rx_action", le="0.0078125"}
        values: 0+6000x20
      - series: pilotlight_probe_duration_seconds_bucket{instance="a", probe="net_rx_action", le="+Inf"}
        values: 0+6000x20
      - series: pilotlight_probe_calls_total{instance="a", probe="net_rx_action"}
        values: 0+6000x20
      - series: pilotlight_net_rx_busy_seconds_total{instance="a", cpu="3"}
        values: 0+57x20
      - series: pilotlight_net_rx_busy_seconds_total{instance="a", cpu="4"}
        values: 0+1x20
    alert_rule_test:
      - eval_time: 12m
        alertname: PilotlightNetRxActionSlow
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: One call of net_rx_action in a hundred on a takes over 5.859ms
              runbook: docs/runbooks.md#pilotlightnetrxactionslow
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/slow?since=10m&probe=net_rx_action&format=svg
      - eval_time: 12m
        alertname: PilotlightReceiveCoreSaturated
        exp_alerts:
          - exp_labels: {instance: a, cpu: "3", severity: warning}
            exp_annotations:
              summary: CPU 3 of a spends 95% of its time receiving packets
              runbook: docs/runbooks.md#pilotlightreceivecoresaturated
              dashboard: /d/pilotlight-receive?var-instance=a
              explain: http://a/explain?from=0&format=html
              stacks: http://a/debug/pprof/profile?since=10m&context=softirq&format=svg

  - name: each kind of blindness fires
    interval: 1m
    input_series:
      - {series: 'up{job="monitoring/pilotlight", instance="a"}', values: 0x20}
      - {series: 'pilotlight_probe_up{instance="b", probe="net_rx_action"}', values: 0x20}
      - {series: 'pilotlight_drops_up{instance="b", part="ledger"}', values: 0x20}
      - {series: 'pilotlight_lost_total{instance="b", source="cpu", reason="ring_full"}', values: 0+600x20}
      - {series: 'pilotlight_sink_behind_windows{instance="b", sink="pyroscope"}', values: 0+6x20}
      - {series: 'pilotlight_sink_last_success_timestamp_seconds{instance="b", sink="otlp"}', values: 0x20}
      - {series: 'pilotlight_config_last_reload_successful{instance="b"}', values: 0x20}
    promql_expr_test:
      - eval_time: 20m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="PilotlightAbsent"}', value: 1}
          - {labels: '{alertname="PilotlightProbeDown"}', value: 1}
          - {labels: '{alertname="PilotlightDropsDown"}', value: 1}
          - {labels: '{alertname="PilotlightLosingData"}', value: 1}
          - {labels: '{alertname="PilotlightSinkBehind"}', value: 2}
          - {labels: '{alertname="PilotlightReloadFailed"}', value: 1}

  - name: one window that a sink gave up fires for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'pilotlight_lost_total{instance="a", source="pyroscope", reason="rejected"}', values: 0x19 1x30}
      - {series: 'pilotlight_lost_total{instance="a", source="pyroscope", reason="evicted"}', values: 0x50}
      - {series: 'pilotlight_lost_total{instance="a", source="otlp_metrics", reason="rejected"}', values: 0x19 1x30}
      - {series: 'process_start_time_seconds{instance="a"}', values: 0x50}
      # It lost the window before its first scrape.
      - {series: 'pilotlight_lost_total{instance="b", source="otlp_profiles", reason="evicted"}', values: _x18 1x30}
      - {series: 'process_start_time_seconds{instance="b"}', values: _x18 1050x30}
    alert_rule_test:
      - {eval_time: 17m, alertname: PilotlightSinkLostWindows}
      - eval_time: 21m
        alertname: PilotlightSinkLostWindows
        exp_alerts:
          - exp_labels: {instance: a, source: pyroscope, reason: rejected, severity: warning}
            exp_annotations:
              summary: Profiles of a did not reach pyroscope (rejected)
              runbook: docs/runbooks.md#pilotlightsinklostwindows
              dashboard: /d/pilotlight-health?var-instance=a
          - exp_labels: {instance: b, source: otlp_profiles, reason: evicted, severity: warning}
            exp_annotations:
              summary: Profiles of b did not reach otlp_profiles (evicted)
              runbook: docs/runbooks.md#pilotlightsinklostwindows
              dashboard: /d/pilotlight-health?var-instance=b
      - {eval_time: 36m, alertname: PilotlightSinkLostWindows}

  - name: a data folder that stays down fires, and one that recovers does not
    interval: 1m
    input_series:
      - {series: 'pilotlight_storage_up{instance="a"}', values: 0x15}
      - {series: 'pilotlight_storage_up{instance="b"}', values: 0x5 1x10}
    alert_rule_test:
      - eval_time: 12m
        alertname: PilotlightStorageDown
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: pilotlight on a cannot write to its data folder, so a restart would lose its history
              runbook: docs/runbooks.md#pilotlightstoragedown
              dashboard: /d/pilotlight-health?var-instance=a

  - name: no exporter at all fires
    interval: 1m
    input_series:
      - {series: 'up{job="node", instance="a"}', values: 1x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: PilotlightAbsent
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No pilotlight is scraped
              runbook: docs/runbooks.md#pilotlightabsent
              dashboard: /d/pilotlight-health
