#!/bin/sh
# Makes /opt/env from the lock named by $1. tuneproof itself is not in the image: the workflow mounts its own copy.
set -eu
case "$1" in *-cuda) compiler="gcc python3-dev" ;; *) compiler="" ;; esac # Triton compiles its launchers at run time.
if [ -n "$compiler" ] || ! python3 -c 'import ensurepip' 2>/dev/null; then
  apt-get update
  # shellcheck disable=SC2086
  apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv $compiler
  rm -rf /var/lib/apt/lists/*
fi
python3 -m venv /opt/env
/opt/env/bin/pip install --no-cache-dir --compile --constraint "/opt/envs/$1.lock" --requirement "/opt/envs/$1.in"
