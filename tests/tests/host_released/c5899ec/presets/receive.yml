description: The receive path, from the driver's poll through netfilter to the protocols
probes:
  - {function: net_rx_action, slow: 1ms}
  - {function: __napi_poll, sample: 8}
  - {function: ip_local_deliver, sample: 16}
  - {function: nf_hook_slow, sample: 16}
  - {function: tcp_v4_rcv, sample: 16}
  - {function: udp_rcv, sample: 16}
