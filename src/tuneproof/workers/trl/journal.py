"""Writes a run's evidence as it trains, in a way that survives a resume."""

import shutil
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash

from tuneproof.proof.evidence import (
    ADAPTER,
    EVENTS,
    EVIDENCE,
    ROLLOUTS,
    START,
    Evidence,
    Probe,
    Request,
    Step,
    read_steps,
)
from tuneproof.proof.weights import adapter_digest, measure_change
from tuneproof.storage import Frozen, write_atomically
from tuneproof.workers.models import save_adapter
from tuneproof.workers.pictures import placeholder_ids
from tuneproof.workers.probing import PROBE_CONTEXT, PROBE_SEQUENCES, take_probe

OPENING = "opening.json"
ADAPTER_PARAMETERS = ("lora_", "modules_to_save", "trainable_tokens")


class Opening(Frozen):
    """The model before its first update, which stays the reference however often the run resumes."""

    format: Literal[1] = 1
    base: str
    sequences: list[list[int]]
    log_probs: list[float]


class Journal:
    def __init__(self, folder: Path, model: Any, on_tree: bool) -> None:
        self.folder, self.model, self.on_tree = folder, model, on_tree
        self.steps: list[Step] = []
        self.opening: Opening | None = None

    def begin(self, step: int) -> None:
        """Cuts the log back to `step`, the last one that the model has taken."""
        for stale in [self.folder / EVIDENCE, *self.folder.glob("reload-*.json")]:
            stale.unlink(missing_ok=True)
        shutil.rmtree(self.folder / ADAPTER, ignore_errors=True)
        write_atomically(self.folder / EVENTS, first_events(self.folder, step).decode())
        self.steps = read_steps(self.folder)
        self.opening = Opening.read(self.folder / OPENING) if step else None
        if not step:
            save_adapter(self.model, self.folder / START)

    def open(self, sequences: list[list[int]]) -> None:
        """Takes the starting probe, on sequences from the first batch."""
        images = set(placeholder_ids(self.model))  # The probe is text alone, so that it needs no data.
        texts = ([token for token in sequence if token not in images] for sequence in sequences)
        distinct = dict.fromkeys(tuple(text[-PROBE_CONTEXT:]) for text in texts if len(text) > 1)
        chosen = [list(sequence) for sequence in distinct][:PROBE_SEQUENCES]
        self.opening = Opening(base=base_checksum(self.model), sequences=chosen, log_probs=self._probe(chosen))
        self.opening.write(self.folder / OPENING)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        with (self.folder / EVENTS).open("ab") as log:
            log.write(step.model_dump_json().encode() + b"\n")

    def close(self, request: Request, stopped_early: bool, rendered: dict[str, Any], notes: dict[str, str]) -> None:
        save_adapter(self.model, self.folder / ADAPTER)
        base = base_checksum(self.model)
        opening = self.opening or Opening(base=base, sequences=[], log_probs=[])
        write_atomically(self.folder / ROLLOUTS, "".join(map(_readable, self.steps)))
        Evidence(
            request=request,
            trainable_tensors=sum(parameter.requires_grad for parameter in self.model.parameters()),
            base_before=opening.base,
            base_after=base,
            adapter=adapter_digest(self.folder / ADAPTER),
            weights=measure_change(self.folder / START, self.folder / ADAPTER),
            probe=Probe(
                sequences=opening.sequences,
                on_tree=self.on_tree,
                start=opening.log_probs,
                trained=self._probe(opening.sequences),
                **rendered,
            ),
            stopped_early=stopped_early,
            notes=notes,
        ).write(self.folder / EVIDENCE)

    def _probe(self, sequences: list[list[int]]) -> list[float]:
        return take_probe(self.model, sequences, self.on_tree) if sequences else []


def first_events(folder: Path, steps: int) -> bytes:
    return b"".join((folder / EVENTS).read_bytes().splitlines(keepends=True)[:steps]) if steps else b""


def base_checksum(model: Any) -> str:
    checksum = xxhash.xxh3_128()
    trains_biases = model.active_peft_config.bias != "none"
    for name, parameter in model.named_parameters():
        if not any(part in name for part in ADAPTER_PARAMETERS) and not (trains_biases and name.endswith("bias")):
            checksum.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _readable(step: Step) -> str:
    text, last_prompt = "", None
    for sample in step.samples:
        if sample.prompt != last_prompt:
            text, last_prompt = f"{text}\n=== step {step.step} ===\n{sample.prompt.strip()}\n", sample.prompt
        reward = "" if sample.reward is None else f"reward {sample.reward:g}: "
        text += f"  -> {reward}{sample.completion!r}\n"
    return text
