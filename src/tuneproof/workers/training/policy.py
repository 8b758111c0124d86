"""The model under training as the event log sees it, and that contract for a PEFT model in this process."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import xxhash
from peft import set_peft_model_state_dict
from safetensors.torch import load_file

from tuneproof.proof.evidence import Probed
from tuneproof.proof.weights import TENSORS
from tuneproof.workers.models.loading import save_adapter
from tuneproof.workers.models.log_probs import take_probe
from tuneproof.workers.models.rows import TokenRow

ADAPTER_PARAMETERS = ("lora_", "modules_to_save", "trainable_tokens")
BF16_ERROR = 2**-7
"""bf16's step from 1 to the next number."""


class Policy(Protocol):
    """The model under training, wherever it lives. `LocalPolicy` is an example."""

    @property
    def on_tree(self) -> bool: ...

    def save(self, folder: Path) -> None: ...

    def checksum(self) -> str:
        """Return a checksum of the base model's weights."""

    def probe(self, rows: Sequence[TokenRow], version: Probed = "current", temperature: float = 1.0) -> list[float]:
        """Return that version's log-probs of the rows' scored tokens, and leave the model as it was."""

    def trainable_tensors(self) -> int: ...


class LocalPolicy(NamedTuple):
    """A PEFT model in this process. The folder `start` holds the adapter that it started from."""

    model: Any
    on_tree: bool
    start: Path

    def save(self, folder: Path) -> None:
        save_adapter(self.model, folder)

    def checksum(self) -> str:
        return base_checksum(self.model)

    def probe(self, rows: Sequence[TokenRow], version: Probed = "current", temperature: float = 1.0) -> list[float]:
        on_tree = self.on_tree and version != "rounded"  # The tree's fused layers would bypass the hooks.
        with self.as_version(version):
            return take_probe(self.model, rows, on_tree, temperature)

    def trainable_tensors(self) -> int:
        return sum(parameter.requires_grad for parameter in self.model.parameters())

    def as_version(self, version: Probed) -> AbstractContextManager[Any]:
        if version == "rounded":
            return rounding_otherwise(self.model)
        return {"current": nullcontext, "start": self._as_it_started, "base": self.model.disable_adapter}[version]()

    @contextmanager
    def _as_it_started(self) -> Iterator[None]:
        current = {
            parameter: parameter.data.clone() for parameter in self.model.parameters() if parameter.requires_grad
        }
        set_peft_model_state_dict(self.model, load_file(self.start / TENSORS), self.model.active_adapter)
        try:
            yield
        finally:
            for parameter, values in current.items():
                parameter.data.copy_(values)


@contextmanager
def rounding_otherwise(model: Any) -> Iterator[None]:
    """Give each layer's output errors of the size of bf16's, as another engine with the same weights would have."""
    generator = torch.Generator(model.device).manual_seed(0)

    def with_errors(layer: Any, inputs: Any, output: Any) -> Any:
        if not (torch.is_tensor(output) and output.is_floating_point()):
            return output
        errors = torch.rand(output.shape, generator=generator, device=output.device) * 2 - 1
        return (output * (1 + BF16_ERROR * errors)).to(output.dtype)

    with ExitStack() as hooks:
        for layer in model.modules():
            if any(True for _ in layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(with_errors))
        yield


def base_checksum(model: Any) -> str:
    checksum = xxhash.xxh3_128()
    trains_biases = model.active_peft_config.bias != "none"
    for name, parameter in model.named_parameters():
        if not any(part in name for part in ADAPTER_PARAMETERS) and not (trains_biases and name.endswith("bias")):
            shard = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            checksum.update(shard.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
            if quantized := getattr(parameter, "quant_state", None):  # A 4-bit weight's scales are no parameters.
                checksum.update(quantized.absmax.cpu().numpy().data)
    return checksum.hexdigest()
