#!/bin/sh
# Runs inside a base image, and gives its arguments to the pip of a new /opt/env. See runtime/images.py.
# tuneproof itself is not in the image: the workflow mounts its own copy.
set -eu
umask 022
python3 -m venv /opt/env
PIP_CONFIG_FILE=/tmp/pip.conf /opt/env/bin/pip install --no-cache-dir --compile "$@"
chmod 755 /opt/env
