#!/bin/sh
# Fails if the protos in the current folder would break a client of the newest release.
set -eu
release=$(git -c versionsort.suffix=- tag --list 'v[0-9]*' --sort=-version:refname 2>/dev/null | head -n 1)
if [ -z "$release" ]; then
  echo "no release to compare the protos with: there is no v* git tag"
  exit 0
fi
echo "comparing the protos with $release"
exec buf breaking --against "$(git rev-parse --path-format=absolute --git-common-dir)#format=git,tag=$release"
