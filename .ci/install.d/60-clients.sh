# The TypeScript and Go clients. make and the tests fetch their pinned libraries.
command -v npm >/dev/null || conda_install 'nodejs=20'
command -v go >/dev/null || conda_install 'go>=1.26'
