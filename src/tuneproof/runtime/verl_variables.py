"""The environment variables that verl and Ray read when they are imported. Imports neither."""

from uuid import uuid4

RUN_VARIABLE = "VERL_TUNEPROOF_RUN"
VENDOR = "tuneproof"
"""verl picks an engine by the vendor that VERL_ENGINE_VENDOR names."""


def verl_variables(device: str, is_local: bool) -> dict[str, str]:
    variables = {
        "VERL_USE_EXTERNAL_MODULES": "tuneproof.workers.verl.plugin",
        "VERL_USE_EXTERNAL_PLUGINS": "none",
        "VERL_ENGINE_DEVICE": "cuda",  # This only selects the engine's class.
        "VERL_ENGINE_VENDOR": VENDOR,
        RUN_VARIABLE: uuid4().hex[:8],
    }
    on_a_cpu = {"VERL_PLATFORM": "cpu"} if device == "cpu" else {}
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"} if is_local else {}
    return variables | on_a_cpu | on_loopback
