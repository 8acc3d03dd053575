# Git entries and buckets, with real stores to test them against.
apt_install git fuse3
conda_install rclone minio-server
command -v npm >/dev/null || conda_install nodejs
if [ ! -x /opt/sandyard-tools/bin/azurite-blob ]; then
  PATH="/opt/sandyard-tools/bin:$PATH" npm install --prefix /opt/sandyard-azurite \
    --no-audit --no-fund --ignore-scripts azurite@3.35.0
  ln -sf /opt/sandyard-azurite/node_modules/.bin/azurite-blob /opt/sandyard-tools/bin/
fi
