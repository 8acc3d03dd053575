# For the agent that is built on the JavaScript SDK.
command -v npm >/dev/null || apt_install nodejs npm
