"""The parts of commands that need a model. Each is started with `python -m`, in an environment that has torch."""

import logging
import sys

# Its kernels would round fp32 to tf32, so that a stored run might not reproduce its probe.
sys.modules.setdefault("fla", None)  # type: ignore[arg-type]  # Python then takes it for not installed.

# As peft imports it, bitsandbytes 0.50 warns on some CPUs that it lacks a kernel from the hub, which we never use.
for _name in ("bitsandbytes.backends.cpu.ops", "kernels._internals.hf_hub"):
    logging.getLogger(_name).setLevel(logging.ERROR)
