"""Removes the host's environment variables that cannot work in an image. A job's process calls it first.

Apptainer passes the whole environment on, which keys, Slurm and the user's code need. But a cluster's modules and a
conda environment name compilers and folders that the image cannot see, and Triton, vLLM and httpx then fail.
"""

import os
import re
import shutil

COMPILERS = ("CC", "CXX")
WRITTEN_FOLDERS = re.compile(
    r"TMPDIR|XDG_\w+_HOME|HF_HOME|HF_\w+_CACHE|TRITON_HOME|VLLM_\w+_ROOT|CUDA_CACHE_PATH|RAY_TMPDIR"
    r"|(TRITON|TORCHINDUCTOR|NUMBA|WANDB)_(CACHE|CONFIG|DATA)_DIR"
)
READ_PATHS = re.compile(r"SSL_CERT_(FILE|DIR)|(CURL|REQUESTS)_CA_BUNDLE|CUDA_(HOME|PATH)|TRITON_\w+_PATH")


def drop_those_that_fail_here() -> None:
    """Keep whatever works, as a cache in a folder that the site mounts does, or a compiler that the image names."""
    for name, value in list(os.environ.items()):
        if not _works(name, value):
            del os.environ[name]


def _works(name: str, value: str) -> bool:
    if name in COMPILERS:
        return shutil.which(value) is not None
    if WRITTEN_FOLDERS.fullmatch(name):  # One may be there only as the parent of the read-only model cache.
        return os.access(value, os.W_OK)
    if READ_PATHS.fullmatch(name):
        return os.access(value, os.R_OK)
    return True
