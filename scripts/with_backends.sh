#!/usr/bin/env bash
# Runs a command in a network that has only loopback, where the tests start an sshd and a Kubernetes of their own:
#     sudo scripts/with_backends.sh .venv/backends .venv/bin/python -m pytest -m backends
#
# The first argument is a conda environment with openssh, etcd, kubernetes-server and kubernetes-client. The command has
# its own processes and mounts too, so nothing is reachable from outside or outlives it.
set -euo pipefail

if [ "$$" != 1 ]; then
    [ "$(id -u)" = 0 ] || { echo "The namespaces need root." >&2; exit 2; }
    exec unshare --net --pid --mount --fork --kill-child --mount-proc "$0" "$@"
fi

programs=$(cd "$1/bin" && pwd)
shift
home=$(mktemp -d)
trap 'kill -KILL -1 2>/dev/null || true; rm -rf "$home"' EXIT  # in this namespace, -1 is only what began here
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo finds no IPv4

# The stand-in for the kubelet adds the pods' names to /etc/hosts, and sshd wants an account and an empty folder.
mkdir -p "$home/bin" /var/empty
cp /etc/hosts "$home"
# Root gets an empty home, so that an ssh session does not run this machine's ~/.bashrc.
awk -F : -v OFS=: -v home="$home" '$3 == 0 { $6 = home } 1' /etc/passwd >"$home/passwd"
grep -q ^sshd: "$home/passwd" || echo "sshd:x:65533:65534::/nonexistent:/usr/sbin/nologin" >>"$home/passwd"
mount --bind "$home/hosts" /etc/hosts
mount --bind "$home/passwd" /etc/passwd
for program in ssh sshd ssh-keygen openssl etcd kubectl kube-apiserver kube-controller-manager kube-scheduler; do
    ln -s "$programs/$program" "$home/bin"
done
export PATH="$home/bin:$PATH" HPSEARCH_TESTS_SANDBOX="$home" KUBECONFIG="$home/kubeconfig" GLOO_SOCKET_IFNAME=lo
export KUBECACHEDIR="$home/kubectl"  # or kubectl would remember the kinds of objects that an earlier server had
unset SSH_AUTH_SOCK HTTP_PROXY HTTPS_PROXY http_proxy https_proxy ALL_PROXY all_proxy
"$@"
