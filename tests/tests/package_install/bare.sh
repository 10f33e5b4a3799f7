#!/bin/sh
# Runs in a root that holds only busybox, pilotlight and two workloads. Prints what the exporter gives.
set -e
fetch() { wget -q -O - "http://127.0.0.1:9947$1"; }

mkdir -p /etc
echo 'nameserver 127.0.0.1' >/etc/resolv.conf
echo '127.0.0.1 pyroscope.listed' >/etc/hosts
cat >/config.yml <<END
window: 1s
export:
  otlp: {endpoint: "http://collector.example:4318", metrics: false}
  pyroscope: {url: "http://pyroscope.listed:4040"}
END
/name_server &
sleep 600 | nc -l -p 4318 >/otlp.request &
sleep 600 | nc -l -p 4040 >/pyroscope.request &
/pilotlight serve --config /config.yml &
until fetch /-/ready >/dev/null 2>&1; do sleep 1; done

/chain_static libc 3000
until [ -s /otlp.request ] && [ -s /pyroscope.request ]; do sleep 1; done
fetch /metrics
echo @@
fetch '/debug/pprof/profile?since=5m&format=folded&comm=chain_static'
echo @@
strings /otlp.request /pyroscope.request
