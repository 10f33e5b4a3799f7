# yaml-language-server: $schema=schema.json
# What `pilotlight serve` does without a file. A key that is left out keeps the value shown here.
# docs/configuration.md is the reference.

listen: 127.0.0.1:9947       # :9947 lets other machines connect
window: 10s                  # stacks are aggregated per window
history: 1h                  # the most that is kept in memory; limits.memory may shorten it
labels: {}                   # added to everything that is pushed
# node: worker-1             # default: NODE_NAME from the environment, else the host name

targets:                     # all empty: the whole machine
  pids: []
  comms: []
  cgroups: []
  namespaces: []
  pods: []
  containers: []
  runtimes: []               # empty: containerd, cri-o, docker and podman

cpu:
  enabled: true
  frequency: 19              # samples a second on each CPU
  stack_bytes: 64KiB         # the most of a user stack that is copied
  source_lines: true         # files, lines and inlined functions, where DWARF exists
  runtimes: [python, jvm, node, ruby, php]
  dispatch_frames: false     # the native frames with which those interpret code
  debug_dirs: []
  debuginfod: []

offcpu:
  enabled: false             # stacks of the threads that wait
  min: 1ms                   # shorter waits are left out

delays:
  enabled: true              # run-queue wait, throttling and I/O wait of each container and unit

drops:
  enabled: true
  reasons: true              # false: the kernel's counters alone
  stacks_per_second: 200
  net_rx_timing: true
  uplinks: []                # empty: the physical devices, else the one with the default route
  classes: {}                # such as {NO_SOCKET: loss}
  max_series: 300
  forget_after: 2m
  zero_for: 0s               # with several scrapers behind one proxy, their interval

default_probes: true         # net_rx_action, keeping the stacks of calls slower than 1ms
presets: []                  # `pilotlight check --list-presets` describes them
probes: []
events: []

limits:
  cpu: 1%                    # of the machine, the hooks' cost included; or off
  cpu_per_core: 5%           # the hooks' cost on any one CPU; or off
  # memory: 64MiB            # default: 64MiB, and 2MiB more for each CPU past 8
  series: 10000

storage:
  # dir: /var/lib/pilotlight # default: STATE_DIRECTORY from the environment; without it, memory only
  max_size: 512MiB
  retention: 7d

export: {}                   # nothing is pushed
server: {}                   # no TLS and no password
