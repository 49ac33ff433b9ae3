#!/usr/bin/env bash
# Runs a command beside a real two-node Slurm: sudo scripts/with_slurm.sh sinfo
#
# It needs root, and Debian's slurm-wlm, munge and iproute2. The daemons and the command share a network namespace
# that has only loopback, and a process namespace, so nothing is reachable from outside or outlives the command.
# Each node has four CPUs and two stand-in GPUs. Its files are in the folder of $SLURM_CONF.
# A third node, with MIG slices, is only there for sinfo to describe, and is always down.
set -euo pipefail

if [ "$$" != 1 ]; then
    for program in slurmctld slurmd munged ip unshare; do
        command -v "$program" >/dev/null || {
            echo "$program is missing. Run: apt-get install --no-install-recommends slurm-wlm munge iproute2" >&2
            exit 2
        }
    done
    [ "$(id -u)" = 0 ] || { echo "Slurm's daemons need root." >&2; exit 2; }
    exec unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"
fi

home=$(mktemp -d)
trap 'kill -KILL -1 2>/dev/null || true; rm -rf "$home"' EXIT  # in this namespace, -1 is only what began here
chmod 755 "$home"
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo finds no IPv4

head -c 128 /dev/urandom >"$home/munge.key"
chmod 400 "$home/munge.key"
munged --force --key-file="$home/munge.key" --socket="$home/munge.socket" --pid-file="$home/munged.pid" \
    --log-file="$home/munged.log" --seed-file="$home/munge.seed"

export SLURM_CONF="$home/slurm.conf" GLOO_SOCKET_IFNAME=lo
cat >"$SLURM_CONF" <<CONF
ClusterName=sandbox
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool-%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/%n.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/%n.log
JobCompType=jobcomp/filetxt
JobCompLoc=$home/completed.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ReturnToService=2
SlurmdTimeout=10
MessageTimeout=4
KillWait=2
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=4096 Gres=gpu:h100:2
NodeName=n1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17002
NodeName=sliced NodeAddr=127.0.0.1 Port=17003 State=DOWN Gres=gpu:a100:1,gpu:nvidia_a100_3g.39gb:4
PreemptType=preempt/partition_prio
PartitionName=main Nodes=n[1-2] Default=YES PriorityTier=1 PreemptMode=REQUEUE
PartitionName=urgent Nodes=n[1-2] PriorityTier=2 PreemptMode=OFF
PartitionName=short Nodes=n[1-2] MaxTime=1 PriorityTier=1
PartitionName=mig Nodes=sliced
PreemptMode=REQUEUE
CONF
for node in n1 n2; do
    mknod "$home/$node-gpu0" c 1 3
    mknod "$home/$node-gpu1" c 1 5
    echo "NodeName=$node Name=gpu Type=h100 File=$home/$node-gpu[0-1]" >>"$home/gres.conf"
done

slurmctld -c
slurmd -N n1
slurmd -N n2
for _ in $(seq 100); do
    [ "$(sinfo --noheader --partition=main --states=idle --format=%D)" = 2 ] && break
    sleep 0.2
done
"$@"
