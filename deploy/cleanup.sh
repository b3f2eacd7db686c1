#!/bin/sh
# Removes the rules that a proxy left behind, with one short-lived pod on each node.
set -eu

usage() {
    echo "usage: $0 sluice|kube-proxy IMAGE NODE..." >&2
    echo "IMAGE is that proxy's own. It must have stopped on the nodes, and another should serve." >&2
    exit 2
}

[ $# -ge 3 ] || usage
proxy=$1 image=$2
shift 2
case $proxy in
sluice)
    program=/sluice security='{"capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN"]}}'
    volumes='[]' mounts='[]'
    ;;
kube-proxy)
    program=kube-proxy security='{"privileged": true}'
    # Without the modules it skips IPVS, and says nothing. Legacy iptables needs the node's lock.
    volumes='[{"name": "modules", "hostPath": {"path": "/lib/modules"}},
        {"name": "lock", "hostPath": {"path": "/run/xtables.lock", "type": "FileOrCreate"}}]'
    mounts='[{"name": "modules", "mountPath": "/lib/modules", "readOnly": true},
        {"name": "lock", "mountPath": "/run/xtables.lock"}]'
    ;;
*) usage ;;
esac

k() { kubectl --namespace="${NAMESPACE:-kube-system}" "$@"; }

start() {
    k create --output=name --filename=- <<END
{"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "$proxy-cleanup-"}, "spec": {
  "nodeName": "$1", "hostNetwork": true, "restartPolicy": "Never", "activeDeadlineSeconds": 180,
  "priorityClassName": "system-node-critical", "tolerations": [{"operator": "Exists"}],
  "automountServiceAccountToken": false, "volumes": $volumes,
  "containers": [{"name": "cleanup", "image": "$image", "imagePullPolicy": "IfNotPresent",
    "command": ["$program", "--cleanup"], "securityContext": $security, "volumeMounts": $mounts}]}}
END
}

# `kubectl wait` takes one outcome only. The count ends the wait for a node that is down.
succeeds() {
    for _ in $(seq 200); do
        case $(k get "$1" --output='jsonpath={.status.phase}') in
        Succeeded) return 0 ;;
        Failed) return 1 ;;
        *) sleep 1 ;;
        esac
    done
    return 1
}

pod=
remove() {
    [ -z "$pod" ] || k delete "$pod" --wait=false >/dev/null || true
    pod=
}
trap remove EXIT
trap 'exit 130' INT TERM

status=0
for node; do
    if kubectl get node "$node" >/dev/null && pod=$(start "$node") && succeeds "$pod"; then
        echo "$node: $proxy's rules are gone"
    else
        echo "$node: failed" >&2
        [ -z "$pod" ] || k logs "$pod" >&2 || k describe "$pod" >&2 || true
        status=1
    fi
    remove
done
exit "$status"
