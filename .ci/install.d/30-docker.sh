apt_install docker.io runsc busybox-static iproute2 mmdebstrap btrfs-progs e2fsprogs
