"""Writes a run's evidence as it trains, in a way that survives a resume. Each backend's recorder calls it."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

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
    Sample,
    Step,
    read_steps,
)
from tuneproof.proof.weights import adapter_digest, measure_change
from tuneproof.storage import Frozen, write_atomically
from tuneproof.workers.models.loading import save_adapter
from tuneproof.workers.models.log_probs import PROBE_CONTEXT, PROBE_SEQUENCES, take_probe
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow

STARTING_STATE = "opening.json"
ADAPTER_PARAMETERS = ("lora_", "modules_to_save", "trainable_tokens")
STEPS_BETWEEN_SAMPLES = 10
SAMPLE_ROWS = 4


class StartingState(Frozen):
    """This describes the model before its first update, which stays the reference however often the run resumes."""

    format: Literal[1] = 1
    base: str
    sequences: list[list[int]]
    log_probs: list[float]


class Policy(Protocol):
    """This is the model under training, wherever it lives. `LocalPolicy` is an example."""

    @property
    def on_tree(self) -> bool: ...

    def save(self, folder: Path) -> None: ...

    def checksum(self) -> str:
        """Return a checksum of the base model's weights."""

    def probe(self, sequences: Sequence[Sequence[int]]) -> list[float]: ...

    def trainable_tensors(self) -> int: ...


class LocalPolicy(NamedTuple):
    """This is a PEFT model in this process."""

    model: Any
    on_tree: bool

    def save(self, folder: Path) -> None:
        save_adapter(self.model, folder)

    def checksum(self) -> str:
        return base_checksum(self.model)

    def probe(self, sequences: Sequence[Sequence[int]]) -> list[float]:
        return take_probe(self.model, sequences, self.on_tree)

    def trainable_tensors(self) -> int:
        return sum(parameter.requires_grad for parameter in self.model.parameters())


class EventLog:
    """A trainer calls `rewind_to`, `probe_start` before any update, `add` for each step, and `write_evidence`."""

    def __init__(self, folder: Path, policy: Policy) -> None:
        self.folder, self.policy = folder, policy
        self.steps: list[Step] = []
        self.starting_state: StartingState | None = None

    def rewind_to(self, step: int) -> None:
        """Cut the log back to `step`, the last one that the model has taken."""
        for stale in [self.folder / EVIDENCE, *self.folder.glob("reload-*.json")]:
            stale.unlink(missing_ok=True)
        shutil.rmtree(self.folder / ADAPTER, ignore_errors=True)
        write_atomically(self.folder / EVENTS, first_events(self.folder, step).decode())
        self.steps = read_steps(self.folder)
        self.starting_state = StartingState.read(self.folder / STARTING_STATE) if step else None
        if not step:
            self.policy.save(self.folder / START)

    def probe_start(self, sequences: list[list[int]], images: Collection[int] = ()) -> None:
        """Probe the starting model on sequences from the first batch, without `images`, so that it needs no data."""
        texts = ([token for token in sequence if token not in images] for sequence in sequences)
        distinct = dict.fromkeys(tuple(text[-PROBE_CONTEXT:]) for text in texts if len(text) > 1)
        chosen = [list(sequence) for sequence in distinct][:PROBE_SEQUENCES]
        base = self.policy.checksum()
        self.starting_state = StartingState(base=base, sequences=chosen, log_probs=self._probe(chosen))
        self.starting_state.write(self.folder / STARTING_STATE)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        with (self.folder / EVENTS).open("ab") as log:
            log.write(step.model_dump_json().encode() + b"\n")

    def write_evidence(
        self, request: Request, stopped_early: bool, rendered: dict[str, Any], notes: dict[str, str]
    ) -> None:
        self.policy.save(self.folder / ADAPTER)
        base = self.policy.checksum()
        start = self.starting_state or StartingState(base=base, sequences=[], log_probs=[])
        write_atomically(self.folder / ROLLOUTS, "".join(map(_samples_as_text, self.steps)))
        Evidence(
            request=request,
            trainable_tensors=self.policy.trainable_tensors(),
            base_before=start.base,
            base_after=base,
            adapter=adapter_digest(self.folder / ADAPTER),
            weights=measure_change(self.folder / START, self.folder / ADAPTER),
            probe=Probe(
                sequences=start.sequences,
                on_tree=self.policy.on_tree,
                start=start.log_probs,
                trained=self._probe(start.sequences),
                **rendered,
            ),
            stopped_early=stopped_early,
            notes=notes,
        ).write(self.folder / EVIDENCE)

    def _probe(self, sequences: list[list[int]]) -> list[float]:
        return self.policy.probe(sequences) if sequences else []


def shows_samples(step: int, steps: int) -> bool:
    return step in (1, steps) or step % STEPS_BETWEEN_SAMPLES == 0


def sample_of(row: TokenRow, renderer: Renderer, reward: float | None = None) -> Sample:
    decode = renderer.tokenizer.decode
    return Sample(prompt=decode(row.prompt), completion=decode(row.ids[row.start :]), reward=reward)


def first_events(folder: Path, steps: int) -> bytes:
    return b"".join((folder / EVENTS).read_bytes().splitlines(keepends=True)[:steps]) if steps else b""


def base_checksum(model: Any) -> str:
    checksum = xxhash.xxh3_128()
    trains_biases = model.active_peft_config.bias != "none"
    for name, parameter in model.named_parameters():
        if not any(part in name for part in ADAPTER_PARAMETERS) and not (trains_biases and name.endswith("bias")):
            shard = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            checksum.update(shard.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def _samples_as_text(step: Step) -> str:
    text, last_prompt = "", None
    for sample in step.samples:
        if sample.prompt != last_prompt:
            text += f"\n=== step {step.step} ===\n{sample.prompt.strip()}\n"
            last_prompt = sample.prompt
        reward = "" if sample.reward is None else f"reward {sample.reward:g}: "
        text += f"  -> {reward}{sample.completion!r}\n"
    return text
