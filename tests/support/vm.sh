#!/bin/bash
# Runs a command under Debian's kernel in a virtual machine that has only cgroup v2.
# The guest has no network, and mounts the host's root file system under a temporary overlay.
# usage: vm.sh COMMAND...
set -euo pipefail
work_directory=$(mktemp --directory --tmpdir=/var/tmp)
trap 'rm -r "$work_directory"' EXIT
{ printf 'cd %q && ' "$PWD"; printf '%q ' env "PATH=$PATH" "HOME=$HOME" "$@"; } > "$work_directory/command"
cd "$work_directory"

apt-get download -qq "$(apt-cache depends linux-image-amd64 | awk '/Depends/ { print $2 }')" 2>/dev/null
dpkg --extract ./*.deb kernel
release=$(ls kernel/lib/modules)
depmod --basedir kernel "$release"
mkdir -p initramfs/{bin,host,layer,root}
modprobe --dirname kernel --set-version "$release" --show-depends --all virtio_pci virtio_blk 9pnet_virtio 9p overlay ext4 |
    awk '$1 == "insmod" && !seen[$2]++ { printf "cp %s initramfs/%02d.ko\n", $2, NR }' | sh
cp /bin/busybox command initramfs
cat > initramfs/init <<'END'
#!/busybox sh
/busybox --install -s /bin
for module in /*.ko; do insmod "$module" 2>/dev/null; done
mount -t 9p -o trans=virtio,cache=loose,msize=512000,ro host /host
mount -t tmpfs layer /layer
mkdir /layer/changes /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/changes,workdir=/layer/work root /root
mount -t devtmpfs dev /root/dev
mkdir /root/dev/shm /root/dev/pts
ln -s /proc/self/fd /root/dev/fd
for entry in proc:proc sysfs:sys cgroup2:sys/fs/cgroup devpts:dev/pts tmpfs:dev/shm tmpfs:run; do
    mount -t "${entry%:*}" none "/root/${entry#*:}"
done
# Page cache tests require a disk-backed file system.
mount -t ext4 /root/dev/vda /root/var/tmp
hostname emulated
ip link set lo up
cp /command /busybox /root/run
exec switch_root /root /bin/bash -c 'bash /run/command; echo "status $?"; /run/busybox poweroff -f'
END
chmod +x initramfs/init
(cd initramfs && find . | cpio --quiet --create --format=newc) > initramfs.cpio
mkfs.ext4 -q disk 2G >/dev/null

qemu-system-x86_64 -cpu max -smp 2 -m 8G -nic none -display none -serial stdio -no-reboot \
    -kernel "kernel/boot/vmlinuz-$release" -initrd initramfs.cpio -append "console=ttyS0 loglevel=1 panic=-1 mitigations=off" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -drive file=disk,format=raw,if=virtio </dev/null | tee console
grep -q '^status 0' console
