#!/bin/sh
# Usage: install.sh DIRECTORY
# Installs what the cluster tests need, where that is possible. A test that lacks a program skips, and says so.

if ! command -v minio >/dev/null && [ ! -x "$1/bin/minio" ]; then
  if conda=$(command -v micromamba || command -v mamba || command -v conda); then
    timeout 900 "$conda" create --yes --quiet --prefix "$1" --channel conda-forge minio-server ||
      echo "Could not install minio-server from conda-forge." >&2
  else
    echo "MinIO comes from conda-forge, which needs micromamba, mamba or conda." >&2
  fi
fi

packages=
command -v ip >/dev/null || packages="$packages iproute2"
command -v chromium >/dev/null || packages="$packages chromium"
if [ -n "$packages" ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  export DEBIAN_FRONTEND=noninteractive
  # shellcheck disable=SC2086
  { apt-get update -qq && apt-get install -qq --yes --no-install-recommends $packages; } >/dev/null ||
    echo "Could not install$packages." >&2
fi
