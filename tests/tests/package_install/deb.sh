#!/bin/bash
# Usage: deb.sh PACKAGE WORKLOAD
#
# Installs, reloads and purges the package under the guest's systemd. Prints what the exporter gives.
set -eu
[[ -n ${PILOTLIGHT_GUEST:-} ]] || { echo "this runs only in a guest" >&2 && exit 1; }
trap 'journalctl --no-pager --unit=pilotlight >&2' EXIT
fetch() { curl --silent --fail "http://127.0.0.1:9947$1"; }
await() { for _ in {1..90}; do "$@" >/dev/null && return; sleep 1; done && false; }
has_metric() { fetch /metrics | grep "$1"; }

install -D "$2" /srv/shop/chain
chown -R 4321 /srv/shop && chmod 700 /srv/shop
await systemctl start basic.target
cd /
dpkg --install "$1" >&2
await fetch /-/ready
[[ $(systemctl is-enabled pilotlight) == enabled ]]
[[ $(ps -o uid= -p "$(systemctl show --value --property=MainPID pilotlight)") -ne 0 ]]

echo 'window: 1s
probes: [{function: outer, binary: /srv/shop/chain}]
events: [{match: sched_switch}]' >/etc/pilotlight/pilotlight.yml
systemctl reload pilotlight
await has_metric 'pilotlight_probe_up{.*probe="outer".*} 1'
systemd-run --quiet --unit=shop setpriv --reuid=4321 /srv/shop/chain libc 60000
fetch '/debug/pprof/profile?seconds=8&format=folded&unit=shop.service&comm=chain' >/tmp/stacks
fetch /metrics
echo @@
cat /tmp/stacks

dpkg --purge pilotlight >&2
[[ $(systemctl is-active pilotlight) == inactive && ! -e /usr/bin/pilotlight ]]
