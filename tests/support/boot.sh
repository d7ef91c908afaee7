#!/bin/bash
# Runs as PID 1 of new namespaces, and executes a systemd that loads only DIRECTORY/units.
# Its root is a temporary overlay on the host's. DIRECTORY and each SHARED path are bind-mounted in place.
# usage: boot.sh DIRECTORY SHARED...
set -eu
directory=$1
layer=$directory/layer
root=$layer/root

mkdir "$layer"
mount -t tmpfs layer "$layer"
mkdir "$layer"/{changes,work,root}
mount -t overlay root -o "lowerdir=/,upperdir=$layer/changes,workdir=$layer/work" "$root"
mount -t proc proc "$root/proc"
mount -o bind,ro "$root/proc/sys" "$root/proc/sys"
mount -t sysfs -o ro sys "$root/sys"
mount -t cgroup2 cgroup "$root/sys/fs/cgroup"
mount -t tmpfs -o mode=755 run "$root/run"
mount -t tmpfs tmp "$root/tmp"
mount -t tmpfs -o mode=755 dev "$root/dev"
cp -a /dev/{null,zero,full,random,urandom,tty} "$root/dev"
mkdir "$root"/dev/{shm,pts}
# A character device at the NVIDIA driver's path, to verify that the unit's hardening allows access to it.
cp -a /dev/zero "$root/dev/nvidiactl"

for path in "$@"; do
    mkdir -p "$root$path"
    # The service's user must be able to reach this Python, which may be in root's home directory.
    parent=$(dirname "$path")
    while [ "$parent" != / ]; do
        chmod o+x "$root$parent"
        parent=$(dirname "$parent")
    done
    mount --bind "$path" "$root$path"
done

cd "$root"
pivot_root . mnt
umount --lazy /mnt
exec setpriv --bounding-set -sys_boot,-sys_module,-sys_time \
    env -i container=test SYSTEMD_UNIT_PATH="$directory/units" /lib/systemd/systemd --system --log-target=null
