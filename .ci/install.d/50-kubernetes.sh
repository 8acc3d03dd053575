apt_install python3 containerd runc containernetworking-plugins nftables iproute2 openssl busybox-static mmdebstrap docker.io
conda_install kubernetes-server=1.34 kubernetes-node=1.34 etcd=3.4 kubernetes-helm docker-compose
