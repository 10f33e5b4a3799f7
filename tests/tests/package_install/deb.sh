#!/bin/bash
# Usage: deb.sh PACKAGE WORKLOAD STATIC_WORKLOAD CROWD
#
# Installs, reloads and purges the package under the guest's systemd. Prints what the exporter gives.
set -eu
[[ -n ${PILOTLIGHT_GUEST:-} ]] || { echo "this runs only in a guest" >&2 && exit 1; }
trap 'journalctl --no-pager --unit=pilotlight >&2' EXIT
fetch() { curl --silent --fail "http://127.0.0.1:9947$1"; }
await() { for _ in {1..90}; do "$@" >/dev/null && return; sleep 1; done && false; }
has_stack() { fetch "/debug/pprof/profile?since=1m&format=folded&$1" | grep "$2"; }
has_metric() { fetch /metrics | grep "$1"; }

install -D "$2" /srv/shop/chain
chown -R 4321 /srv/shop && chmod 700 /srv/shop
await systemctl start basic.target
cd /
dpkg --install "$1" >&2
await fetch /-/ready
[[ $(systemctl is-enabled pilotlight) == enabled ]]
[[ $(ps -o uid= -p "$(systemctl show --value --property=MainPID pilotlight)") -ne 0 ]]

# A container as Docker would leave it. Its program is stripped, and a debuginfod has the symbols.
id=$(printf 'c%.0s' {1..64})
mkdir -p "/var/lib/docker/containers/$id" /srv/engine/{tmp,usr/bin}
echo '{"Name": "/engine", "Config": {}}' >"/var/lib/docker/containers/$id/config.v2.json"
install -o 4321 "$3.stripped" /srv/engine/engine
install -o 4321 "$3" /srv/engine/usr/bin/idle
install -D "$3" "/srv/debuginfod/buildid/$(readelf -n "$3" | sed -n 's/.*Build ID: //p')/debuginfo"
systemd-run --quiet busybox httpd -f -p 127.0.0.1:8002 -h /srv/debuginfod

echo 'window: 1s
cpu: {debuginfod: "http://127.0.0.1:8002"}
probes: [{function: outer, binary: /srv/shop/chain}, {name: inside, function: outer, binary: /usr/bin/idle}]
events: [{match: sched_switch}]' >/etc/pilotlight/pilotlight.yml
systemctl reload pilotlight
await has_metric 'pilotlight_probe_up{.*probe="outer".*} 1'
systemd-run --quiet --unit=shop setpriv --reuid=4321 /srv/shop/chain libc 60000
fetch '/debug/pprof/profile?seconds=8&format=folded&unit=shop.service&comm=chain' >/tmp/stacks
systemctl stop shop
systemd-run --quiet --scope --unit="docker-$id" unshare --pid --fork --kill-child \
    unshare --mount --root=/srv/engine /engine jit 600000 </dev/null >/tmp/code &
await grep 'code at' /tmp/code
sed 's/code at \(.*\)/\1 10 generated_loop/' /tmp/code >/srv/engine/tmp/perf-1.map
await has_stack container=engine 'outer;.*generated_loop'
await has_metric 'pilotlight_probe_up{.*probe="inside".*} 1'
systemctl kill --signal=KILL "docker-$id.scope"
grep --quiet LEASE /proc/locks
[[ $(ps -eLo comm=,policy= | awk '$1 == "drain" { print $2 }') == RR ]]
fetch /metrics
echo @@
cat /tmp/stacks
echo @@
# In the root cgroup, each of the thousand competes with the whole of system.slice.
(echo "$BASHPID" >/sys/fs/cgroup/cgroup.procs && "$4" 1000 10 <<<go >/dev/null)
sleep 3
fetch /metrics

# The unit's data folder outlasts a restart, and is its user's alone.
systemctl restart pilotlight
await fetch /-/ready
fetch '/debug/pprof/profile?since=1h&format=folded&unit=shop.service' | grep --quiet outer
[[ -z $(find /var/lib/pilotlight/ -perm /077) ]]

dpkg --purge pilotlight >&2
[[ $(systemctl is-active pilotlight) == inactive && ! -e /usr/bin/pilotlight && ! -e /var/cache/pilotlight && ! -e /var/lib/private/pilotlight ]]
