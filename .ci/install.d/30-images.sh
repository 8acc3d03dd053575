apt_install mmdebstrap busybox-static docker-registry bubblewrap
