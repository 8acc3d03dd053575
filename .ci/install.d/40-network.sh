# The programs that tests of egress run inside sandboxes, and a company proxy.
apt_install curl git tinyproxy-bin
[ -x /usr/bin/npm ] || apt_install nodejs npm
command -v go >/dev/null || apt_install golang-go
