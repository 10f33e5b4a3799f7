#!/bin/bash
# Usage: nfs.sh start|opens|stop
#
# An NFS server on the guest's loopback, over a disk that takes 50 ms for each write.
set -euo pipefail
base=/run/lines-nfs

case $1 in
start)
    modprobe -a loop dm-delay ext4 nfsd nfsv4
    mkdir -p $base/export $base/client
    truncate -s 16M $base/disk
    mkfs.ext4 -q $base/disk
    disk=$(losetup --find --show $base/disk)
    dmsetup create --noudevsync lines-slow --table "0 32768 delay $disk 0 0 $disk 0 50"
    dmsetup mknodes lines-slow
    mount /dev/mapper/lines-slow $base/export
    # With a delegation, the client would open a file without asking the server.
    echo 0 >/proc/sys/fs/leases-enable
    mountpoint -q /proc/fs/nfsd || mount -t nfsd nfsd /proc/fs/nfsd
    exportfs -i -o rw,sync,fsid=0,no_root_squash,no_subtree_check "127.0.0.1:$base/export"
    rpc.mountd --foreground --no-nfs-version 3 &>$base/mountd.log &
    echo $! >$base/mountd.pid
    rpc.nfsd --no-nfs-version 3 --no-udp --host 127.0.0.1 2
    echo Y >/proc/fs/nfsd/v4_end_grace
    mount -t nfs4 -o vers=4.2 127.0.0.1:/ $base/client
    ;;
opens)
    # Eight opens by name, which create their file, and then four by file handle.
    for number in 1 2 3 4 5 6 7 8; do : >"$base/client/$$-$number"; done
    for number in 1 2 3 4; do : <"$base/client/$$-$number"; done
    ;;
stop)
    set +e
    umount $base/client
    rpc.nfsd 0
    kill "$(<$base/mountd.pid)"
    exportfs -u "127.0.0.1:$base/export"
    exportfs -f
    umount $base/export
    dmsetup remove --noudevsync lines-slow
    losetup --detach "$(losetup --associated $base/disk --noheadings --output NAME)"
    echo 1 >/proc/sys/fs/leases-enable
    rm -r $base
    ;;
esac
