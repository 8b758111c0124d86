"""The environment variables that verl and Ray read when they are imported. Imports neither."""

from uuid import uuid4

RUN_VARIABLE = "VERL_TUNEPROOF_RUN"
VENDOR = "tuneproof"
"""verl picks an engine by the vendor that VERL_ENGINE_VENDOR names."""
ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    "VLLM_HOST_IP": "127.0.0.1",
}
"""Variables that keep torch.distributed and vLLM off the network, here and in `VllmSampler`."""
PRIVATE_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
"""With the first, Ray takes loopback for the node's address. Each cluster gets its token when it starts."""


def verl_variables(device: str, is_local: bool) -> dict[str, str]:
    variables = {
        "VERL_USE_EXTERNAL_MODULES": "tuneproof.workers.verl.plugin",
        "VERL_USE_EXTERNAL_PLUGINS": "none",
        "VERL_ENGINE_DEVICE": "cuda",  # This only selects the engine's class.
        "VERL_ENGINE_VENDOR": VENDOR,
        RUN_VARIABLE: uuid4().hex[:8],
    }
    on_a_cpu = {"VERL_PLATFORM": "cpu"} if device == "cpu" else {}
    return variables | on_a_cpu | (ON_LOOPBACK | PRIVATE_RAY if is_local else {})
