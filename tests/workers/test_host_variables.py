"""Which of the host's variables a worker keeps in an image. The deployed tier tries them in a real one."""

import os
import sys
from unittest.mock import patch

from tuneproof.workers.host_variables import drop_those_that_fail_here


def test_only_the_tools_variables_that_cannot_work_are_dropped(tmp_path):
    working = {"CXX": sys.executable, "TRITON_CACHE_DIR": str(tmp_path), "SSL_CERT_DIR": str(tmp_path)}
    working |= {"API_PATH": "/v1/chat", "HF_TOKEN": "/a+key"}
    failing = dict.fromkeys(["XDG_CACHE_HOME", "TMPDIR", "SSL_CERT_FILE", "TRITON_LIBCUDA_PATH"], f"{tmp_path}/unseen")
    with patch.dict(os.environ, working | failing | {"CC": "x86_64-conda-linux-gnu-cc"}, clear=True):
        drop_those_that_fail_here()
        assert dict(os.environ) == working
