apt_install clang libclang-rt-dev util-linux
