"""Prints the Python of an environment with vLLM for `make test-vllm`, and makes that first if it is not there.

It holds what trl-cuda.lock has beyond the environment that runs this script, whose packages it also sees. So torch is
not installed twice, whichever build it is.
"""

import re
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from tuneproof.runtime import locks
from tuneproof.runtime.software import installed_version
from tuneproof.shipped import shipped
from tuneproof.storage import digest, file_digest

ONLY_FOR_CUDA = re.compile(
    r"nvidia-|cuda-|triton=|fla-core=|tilelang|tokenspeed|quack|humming|numba=|llvmlite=|torchaudio=|torchcodec="
)


def run(*command):
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)


def main():
    lock = shipped("envs/trl-cuda.lock")
    sources = [lock, shipped("envs/trl.lock"), Path(__file__)]
    key = digest([*map(file_digest, sources), installed_version("torch"), installed_version("vllm"), sys.version])
    folder = locks.root() / f"vllm-on-cpu-{key[:12]}"
    python, packages = folder / "bin" / "python", Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    is_ready = (folder / locks.READY).exists()
    if not is_ready:
        run(sys.executable, "-m", "venv", "--clear", folder)
    # This is written each time, because the next checkout may be elsewhere.
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    if not is_ready:
        wanted = [line for line in lock.read_text().splitlines(keepends=True) if not ONLY_FOR_CUDA.match(line)]
        (folder / "wanted.txt").write_text("".join(wanted))
        run(python, "-m", "pip", "install", "--quiet", "--compile", "--no-deps", "-r", folder / "wanted.txt")
        # vLLM's multimodal classes import torchvision 0.28. Beside torch's build for a CPU its compiled operations
        # do not load, and then this module, which only describes them to torch.compile, fails the whole import.
        if subprocess.run([python, "-c", "import torchvision"], capture_output=True).returncode:
            (packages / "torchvision" / "_meta_registrations.py").write_text("")
        (folder / locks.READY).touch()
    print(python)


if __name__ == "__main__":
    main()
