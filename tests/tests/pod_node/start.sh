#!/bin/bash
# Usage: start.sh KIT docker|cluster
#
# Starts Docker, or a Kubernetes of one node without controllers, in this guest. KIT is the
# folder that tests/prepare/pod_node fills. The daemons log to /var/log/NAME.log.
set -euo pipefail
[[ -n ${PILOTLIGHT_GUEST:-} ]] || { echo "this runs only in a guest" >&2 && exit 1; }
kit=$1

# Under emulation, collecting garbage is a large part of what the Go daemons do.
export GOGC=300

declare -A daemons
daemon() {
    setsid "$@" </dev/null &>"/var/log/$1.log" &
    daemons[$1]=$!
}

# Repeats a command until it succeeds, unless a daemon ends.
await() {
    local name
    until "$@" &>/dev/null; do
        for name in "${!daemons[@]}"; do
            kill -0 "${daemons[$name]}" || { tail "/var/log/$name.log" >&2 && exit 1; }
        done
        sleep 2
    done
}

# Starting kubectl takes seconds here, so whatever polls goes through one `kubectl proxy`.
api_says() { [[ $(busybox wget -q -O - "http://127.0.0.1:8001$1") == *"$2"* ]]; }

install_programs() {
    [[ ! -e /usr/local/bin/kubectl ]] || return 0
    cp --recursive --symbolic-link --force "$kit/runtimes/usr" /
    cp --recursive --no-dereference "$kit/runtimes/etc" /
    ln -sf "$kit"/bin/* /usr/local/bin/
    # An overlay cannot keep its changes on another, and the kubelet shares mounts.
    for directory in /var/lib/{containerd,containers,docker,etcd,kubelet}; do
        mkdir -p "$directory"
        mount -t tmpfs tmpfs "$directory"
    done
    mount --make-rshared /
}

# Left to start a containerd of its own, Docker gives up after 15 seconds.
start_docker() {
    daemon dockerd --containerd=/run/containerd/containerd.sock --iptables=false --bridge=none
    await test -S /run/docker.sock
    docker load --quiet --input "$kit/busybox.tar"
}

start_api_server() {
    echo 'token,admin,1,system:masters' >tokens.csv
    cat >kubeconfig <<END
apiVersion: v1
kind: Config
users: [{name: it, user: {token: token}}]
clusters: [{name: it, cluster: {server: "https://127.0.0.1:6443", insecure-skip-tls-verify: true}}]
contexts: [{name: it, context: {cluster: it, user: it}}]
current-context: it
END
    install -D kubeconfig "$HOME/.kube/config"
    # As on GKE.
    cat >admission.yaml <<END
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources:
        - resource: pods
          matchScopes: [{scopeName: PriorityClass, operator: In, values: [system-node-critical]}]
END
    daemon etcd --data-dir=/var/lib/etcd --heartbeat-interval=1000 --election-timeout=5000 --unsafe-no-fsync
    daemon kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
        --tls-cert-file="$kit/node.crt" --tls-private-key-file="$kit/node.key" \
        --advertise-address=192.0.2.1 --service-cluster-ip-range=10.96.0.0/24 --endpoint-reconciler-type=none \
        --token-auth-file=tokens.csv --service-account-issuer=test --service-account-key-file="$kit/node.key" \
        --service-account-signing-key-file="$kit/node.key" --kubelet-preferred-address-types=InternalIP \
        --allow-privileged=false --disable-admission-plugins=ServiceAccount,TaintNodesByCondition \
        --enable-priority-and-fairness=false --watch-cache=false --admission-control-config-file=admission.yaml
    daemon kubectl proxy --port=8001
}

start_containerd() {
    [[ ! -S /run/containerd/containerd.sock ]] || return 0
    mkdir -p networks
    cat >networks/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}]}
END
    cat >containerd.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:test"
disable_apparmor = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$PWD/networks"}
END
    daemon containerd --config containerd.toml
    await test -S /run/containerd/containerd.sock
}

start_kubelet() {
    cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
tlsCertFile: $kit/node.crt
tlsPrivateKeyFile: $kit/node.key
syncFrequency: 10s
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
evictionHard: {memory.available: 1Mi}
END
    await api_says /api/v1/namespaces/default Active
    daemon kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --node-ip=192.0.2.1 --housekeeping-interval=1m
    await api_says /api/v1/nodes/guest KubeletReady
}

install_programs
mkdir -p /run/cluster && cd /run/cluster
start_containerd
if [[ $2 == docker ]]; then
    start_docker
else
    ip link add node type dummy
    ip address add 192.0.2.1/24 dev node
    ip link set node up
    ip route add default dev node
    start_api_server
    for image in "$kit"/*.tar; do ctr --namespace k8s.io images import "$image"; done
    start_kubelet
fi
