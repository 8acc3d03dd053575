apt_install libseccomp2 uidmap e2fsprogs util-linux
