#!/bin/sh
# `tools.sh check LOCK` fails if a base image lacks what the lock needs. `tools.sh add LOCK` installs that, as root.
set -eu
case "$2" in *-cuda) compiler="gcc python3-dev" ;; *) compiler="" ;; esac # Triton compiles its launchers at run time.
if [ "$1" = check ]; then
  headers=$(python3 -c 'import ensurepip, sysconfig; print(sysconfig.get_path("include"))')
  [ -z "$compiler" ] || { command -v gcc && ls "$headers/Python.h"; }
else
  # Where root is only imitated, there is no other user for apt to download as.
  apt="apt-get --option APT::Sandbox::User=root"
  $apt update
  # shellcheck disable=SC2086
  DEBIAN_FRONTEND=noninteractive $apt install --yes --no-install-recommends ca-certificates python3-venv $compiler
  $apt clean
fi
