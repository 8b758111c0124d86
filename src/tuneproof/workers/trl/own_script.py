"""The proof for people who run trl from a script of their own."""

import subprocess
import sys
import warnings
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from trl import DistillationTrainer, GRPOTrainer, SFTTrainer

from tuneproof.tasks.log_probs import check_log_probs
from tuneproof.workers.models.rows import TokenRow
from tuneproof.workers.trl.eavesdrop import eavesdrop
from tuneproof.workers.trl.witness import GrpoWitness, OpdWitness, SftWitness, Witness

WITNESSES = {SFTTrainer: SftWitness, GRPOTrainer: GrpoWitness, DistillationTrainer: OpdWitness}
PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}


class _OwnScript(Witness):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not (isinstance(self.model, PeftModel) and isinstance(self.model.active_peft_config, LoraConfig)):
            raise ValueError("with_proof needs a LoRA adapter: pass `peft_config=LoraConfig(...)` or a PeftModel.")
        if self.accelerator.num_processes > 1:
            raise ValueError("with_proof records one process only. Train on one device.")
        if rollout_func := vars(self).get("rollout_func"):
            self.rollout_func = partial(self._checked_rollouts, rollout_func)

    def _checked_rollouts(self, rollout_func: Any, *args: Any) -> Any:
        output = rollout_func(*args)
        if output.get("logprobs") is not None and "completion_ids" in output:
            check_log_probs("rollout_func", output["logprobs"], list(map(len, output["completion_ids"])))
        return output

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        """A subclass may compute these in its own way."""
        result = super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
        )
        source, lengths = f"{type(self).__name__}._get_per_token_logps_and_entropies", [logits_to_keep] * len(input_ids)
        check_log_probs(
            source, result[0], lengths, input_ids.device, needs_gradient=model is self.model and torch.is_grad_enabled()
        )
        return result

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> Any:
        if images is not None or not self.is_sampler_check_due():
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        with eavesdrop(self.model, self.temperature) as overheard:
            result = super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        completions = result[0] if isinstance(result, tuple) else result
        if sampled := overheard.log_probs(completions):
            rows = [
                TokenRow.ending(prompt + ids, len(ids)) for prompt, ids in zip(prompt_ids, completions, strict=True)
            ]
            self.check_sampler(list(zip(rows, sampled, strict=True)))
        return result

    def train(self, *args: Any, **kwargs: Any) -> Any:
        result = super().train(*args, **kwargs)
        base, precision = self.model.get_base_model(), PRECISIONS.get(self.model.dtype)
        if not self.event_log.starting_state:
            return result
        command = [sys.executable, "-m", "tuneproof.workers.commands.reload", str(self.watch.folder), base.name_or_path]
        is_reloadable = precision and base.name_or_path and not getattr(base, "is_quantized", False)
        revision = getattr(base.config, "_commit_hash", None) or "main"
        if not is_reloadable or subprocess.run([*command, revision, base.device.type, str(precision)]).returncode:
            warnings.warn("The adapter could not be reloaded, so one claim will read 'cannot tell'.", stacklevel=2)
        return result


def with_proof(trainer_class: type) -> type:
    """A subclass of a trl trainer that trains the same, and records evidence in `OUTPUT_DIR/proof`.

    >>> trainer = with_proof(GRPOTrainer)(model=..., args=GRPOConfig("out"), peft_config=LoraConfig(), ...)
    >>> trainer.train()

    Then `tuneproof verify out` gives the verdict.
    """
    for trl_class, witness in WITNESSES.items():
        if issubclass(trainer_class, trl_class):
            return type(trainer_class.__name__, (_OwnScript, witness, trainer_class), {})
    raise TypeError(f"with_proof takes {', '.join(known.__name__ for known in WITNESSES)}, or a subclass of one.")
