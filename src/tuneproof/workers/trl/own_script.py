"""`with_proof`, which `tuneproof.trl` exports: the proof for people who run trl from a script of their own."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor
from trl import DistillationTrainer, GRPOTrainer, SFTTrainer

from tuneproof.tasks.log_probs import check_log_probs
from tuneproof.workers.models.loading import without_peft
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.trl.overrides import DistillationOverrides, GenerationOverrides, GRPOOverrides
from tuneproof.workers.trl.recorder import EvidenceRecorder, RecordedTrainer
from tuneproof.workers.trl.rows import sampled_rows, with_reference

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}


def with_proof(trainer_class: type) -> type:
    """Return a subclass of a trl trainer that trains the same, and records evidence in `OUTPUT_DIR/proof`.

    >>> trainer = with_proof(GRPOTrainer)(model=..., args=GRPOConfig("out"), peft_config=LoraConfig(), ...)
    >>> trainer.train()

    Then `tuneproof verify out` gives the verdict.
    """
    wrappers = {SFTTrainer: _SFTWithProof, GRPOTrainer: _GRPOWithProof, DistillationTrainer: _DistillationWithProof}
    for trl_class, wrapper in wrappers.items():
        if issubclass(trainer_class, trl_class):
            return type(trainer_class.__name__, (wrapper, trainer_class), {})
    raise TypeError(f"with_proof takes {', '.join(known.__name__ for known in wrappers)}, or a subclass of one.")


class _WithProof(RecordedTrainer):
    method: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not (isinstance(self.model, PeftModel) and isinstance(self.model.active_peft_config, LoraConfig)):
            raise ValueError("with_proof needs a LoRA adapter: pass `peft_config=LoraConfig(...)` or a PeftModel.")
        if self.accelerator.num_processes > 1:
            raise ValueError("with_proof records one process only. Train on one device.")
        self.recorder = EvidenceRecorder(self, Path(self.args.output_dir) / "proof", self.method)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.model.training:
            self.recorder.record_batch(inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train, and then reload the adapter in a new process, which shows that the saved one is the trained one."""
        result = super().train(*args, **kwargs)
        if not self.recorder.event_log.starting_state:
            return result
        base, precision = self.model.get_base_model(), PRECISIONS.get(self.model.dtype)
        is_reloadable = precision and base.name_or_path and not getattr(base, "is_quantized", False)
        revision = getattr(base.config, "_commit_hash", None) or "main"
        arguments = [str(self.recorder.folder), base.name_or_path, revision, base.device.type, str(precision)]
        command = [sys.executable, "-m", "tuneproof.workers.commands.reload", *arguments]
        if not is_reloadable or subprocess.run(command).returncode:
            warnings.warn("The adapter could not be reloaded, so one claim will read 'cannot tell'.", stacklevel=2)
        return result


class _SFTWithProof(_WithProof):
    method = "sft"


class _SamplingWithProof(_WithProof, GenerationOverrides):
    def generate_completions(self, by_trl: Callable[[], Any], prompt_ids: list[list[int]], images: Any) -> Any:
        """Let trl sample, and on the last step check the sampler's log-probs against the model's."""
        # Under dropout no two passes agree, so a comparison would show nothing.
        has_dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in self.model.modules())
        if images is not None or has_dropout or not self.recorder.is_sampler_check_due():
            return by_trl()
        sampled = _SampledLogProbs(self.temperature)
        with without_peft(self.model).register_forward_hook(sampled.after_forward, with_kwargs=True):
            result = by_trl()
        completions = result[0] if isinstance(result, tuple) else result
        if log_probs := sampled.of(completions):
            pairs = zip(prompt_ids, completions, strict=True)
            rows = [TokenRow.ending(prompt + ids, len(ids)) for prompt, ids in pairs]
            self.recorder.check_sampler(list(zip(rows, log_probs, strict=True)), self.temperature)
        return result


class _GRPOWithProof(_SamplingWithProof, GRPOOverrides):
    method = "grpo"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recorder.group_size = self.num_generations
        if rollout_func := vars(self).get("rollout_func"):
            self.rollout_func = partial(_checked_rollouts, rollout_func)

    def finish_batch(self, batch: dict[str, Any], rewards: Tensor, completions: list[list[int]]) -> dict[str, Any]:
        if self.model.training:
            truncated = [ids[-1] not in self.eos_token_ids for ids in completions]
            self.recorder.record_groups(batch, rewards.tolist(), completions, truncated)
            if self.beta and "pixel_values" not in batch:
                self.recorder.check_reference(with_reference(sampled_rows(batch), batch), self.temperature)
        return batch

    def completion_log_probs(self, by_trl: Callable[[], Any], model: Any, input_ids: Tensor, width: int) -> Any:
        """Check the log-probs, which the user's subclass may compute in its own way."""
        result, source = by_trl(), f"{type(self).__name__}._get_per_token_logps_and_entropies"
        needs_gradient = model is self.model and torch.is_grad_enabled()
        check_log_probs(source, result[0], [width] * len(input_ids), input_ids.device, needs_gradient=needs_gradient)
        return result


class _DistillationWithProof(_SamplingWithProof, DistillationOverrides):
    method = "opd"

    def distillation_loss(self, by_trl: Callable[[], Any], *_: Any) -> Any:
        result = by_trl()
        if self.model.training:
            self.recorder.record_teacher_gap(result[0])
        return result


def _checked_rollouts(rollout_func: Any, *args: Any) -> Any:
    output = rollout_func(*args)
    if output.get("logprobs") is not None and "completion_ids" in output:
        check_log_probs("rollout_func", output["logprobs"], list(map(len, output["completion_ids"])))
    return output


class _SampledLogProbs:
    """Gets the sampler's own log-probs out of `generate`, which trl 1.20 calls without keeping them."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._chosen: list[list[float]] = []
        self._latest: Tensor | None = None

    def after_forward(self, module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        # Each pass is fed the tokens that were chosen from the pass before, so only one distribution is held.
        if self._latest is not None:
            self._chosen.append(self._latest.gather(1, kwargs["input_ids"][:, -1:])[:, 0].tolist())
        self._latest = (output.logits[:, -1].float() / self._temperature).log_softmax(-1)

    def of(self, completions: list[list[int]]) -> list[list[float]]:
        """Return each completion's log-probs, or nothing if the model never ran, as when another engine samples."""
        if (latest := self._latest) is None:
            return []
        return [
            [*(column[row] for column in self._chosen), latest[row, ids[-1]].item()][: len(ids)]
            for row, ids in enumerate(completions)
        ]
