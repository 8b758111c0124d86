"""Stand-ins for a machine with cards, and for large models of which only the config is here."""

import json
import os

from tuneproof.runtime.models import config_folder

COMMIT = "1" * 40
NVIDIA_SMI = """#!/bin/sh
case "$1" in
  --query-gpu=compute_cap) printf '%s\\n' {capabilities} ;;
  --query-gpu=memory.total) printf '%s\\n' {memories} ;;
  --query-gpu=memory.used,memory.total) printf '%s\\n' {uses} ;;
  --query-gpu=uuid) printf '%s\\n' {uuids} ;;
  --query-gpu=driver_version) echo {driver} ;;
  -L) echo 'GPU 0: A card (UUID: GPU-0a)' ;;
  *) echo '| NVIDIA-SMI {driver}   Driver Version: {driver}   CUDA Version: {cuda} |' ;;
esac
"""
QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 128,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "sliding_window": None,
}
SIZES = {
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12288, 36, 32, False),
    "14B": (5120, 17408, 40, 40, False),
}
SIZE_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")


def qwen3_config(size):
    return QWEN3 | dict(zip(SIZE_KEYS, SIZES[size], strict=True))


def plug_in(folder, monkeypatch, memories=("24564 MiB",), driver="580.65.06", cuda="13.0", capability="8.9", used=()):
    """Puts an nvidia-smi on PATH that lists a card for each memory. `capability` and `used` may have one for each."""
    lists = {
        "capabilities": [capability] * len(memories) if isinstance(capability, str) else capability,
        "memories": [f"'{memory}'" for memory in memories],
        "uses": [f"'{use} MiB, {memory}'" for use, memory in zip(used or [0] * len(memories), memories, strict=True)],
        "uuids": [f"GPU-{index}a" for index in range(len(memories))],
    }
    (folder / "bin").mkdir(exist_ok=True)
    script = folder / "bin" / "nvidia-smi"
    script.write_text(NVIDIA_SMI.format(driver=driver, cuda=cuda, **{key: " ".join(lists[key]) for key in lists}))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def install_torch(folder, cuda):
    """Leaves in `folder` what planning reads of a build of torch. An import still finds the real one."""
    (folder / "torch").mkdir(parents=True)
    (folder / "torch" / "version.py").write_text(f"__version__ = '2.13.0'\ncuda: Optional[str] = {cuda!r}\n")
    (folder / "torch-2.13.0.dist-info").mkdir()
    (folder / "torch-2.13.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.13.0\n")
    return folder


def on_the_hub(folder, monkeypatch, size):
    """Returns the id of a Qwen3 whose config, and nothing else, is in the hub's cache."""
    repository = folder / "hub" / f"models--Qwen--Qwen3-{size}"
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(qwen3_config(size)))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
    config_folder.cache_clear()
    return f"Qwen/Qwen3-{size}"
