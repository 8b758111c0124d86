# From the repository's root: podman build --file containers/trl.Containerfile [--build-arg LOCK=trl-cuda] .
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
FROM ${BASE_IMAGE}
ARG LOCK=trl
COPY containers/install.sh envs/worker.in envs/${LOCK}.in envs/${LOCK}.lock /opt/envs/
RUN --mount=type=secret,id=pip,target=/etc/pip.conf sh /opt/envs/install.sh "${LOCK}"
ENV PATH=/opt/env/bin:/usr/local/bin:/usr/bin:/bin LANG=C.UTF-8 PYTHONNOUSERSITE=1
