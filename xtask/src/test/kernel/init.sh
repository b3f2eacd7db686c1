#!/bin/sh
# Process 1 of the guest. The kernel loads modules on demand, as it does on a node.
set -eu
if [ $$ != 1 ]; then
    echo "this script is for the virtual machine of: cargo xtask test --kernel" >&2
    exit 2
fi
export PATH=/bin SLUICE=/bin/sluice SLUICE_RELEASED=/bin/sluice-released

# The machine stops at once, so the console has to drain first.
trap 'echo "guest status: $?"; stty -F /dev/console sane; echo b >/proc/sysrq-trigger' EXIT

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/shm /var/run
ln -s /proc/self/fd/0 /dev/stdin
for program in iptables ip6tables; do
    for suffix in "" -save -restore; do ln -s xtables-nft-multi "/bin/$program$suffix"; done
done
echo /bin/modprobe >/proc/sys/kernel/modprobe
depmod 2>/dev/null
# Nothing asks for this one: on a node, the network plugin loads it.
modprobe br_netfilter

# shellcheck disable=SC2046 # Each line is one argument, and has no spaces.
suites $(cat /arguments)

printf 'loaded modules:'
while read -r module _; do printf ' %s' "$module"; done </proc/modules
echo
