"""Writes a run's evidence as it trains, in a way that survives a resume. Each backend's recorder calls it."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from tuneproof.proof.evidence import (
    ADAPTER,
    EVENTS,
    EVIDENCE,
    ROLLOUTS,
    START,
    Evidence,
    Leads,
    Probe,
    Request,
    Sample,
    Step,
    Version,
    dead_components,
    read_steps,
)
from tuneproof.proof.nearness import lead_over_rival
from tuneproof.proof.weights import adapter_digest, measure_change
from tuneproof.settings import Precision
from tuneproof.storage import Frozen, write_atomically
from tuneproof.workers.models.log_probs import probe_rows
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import TokenRow, without_repeats
from tuneproof.workers.training.policy import Policy
from tuneproof.workers.training.work_clock import WorkClock

STARTING_STATE = "opening.json"
STEPS_BETWEEN_SAMPLES = 10
SAMPLE_ROWS = 4
PROBE_CONTEXT = 256
PROBE_SIZES = {"fp32": (2, 8), "bf16": (16, 128)}
"""A probe has this many sequences, and scores this many tokens at the end of each. Noise takes more to average out."""
COMPARED_ROWS, COMPARED_TOKENS = 64, 128
"""A sampler or a reference is compared on this many samples, and on this many tokens at the start of each."""

LoggedSample = tuple[TokenRow, Sequence[float]]
"""This is a sample, with the log-probs that a sampler or a reference gave its scored tokens."""


class StartingState(Frozen):
    """This describes the model before its first update, which stays the reference however often the run resumes."""

    format: Literal[1] = 1
    base: str
    sequences: list[list[int]]
    scored: list[int] | None = None
    log_probs: list[float]


class EventLog:
    """A trainer calls `rewind_to`, `probe_start` before any update, `add` for each step, and `write_evidence`."""

    def __init__(self, folder: Path, policy: Policy, precision: Precision, clock: WorkClock) -> None:
        self.folder, self.policy, self.precision, self.clock = folder, policy, precision, clock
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
        count, tokens = PROBE_SIZES[self.precision]
        texts = ([token for token in sequence if token not in images][-PROBE_CONTEXT:] for sequence in sequences)
        rows = without_repeats([TokenRow.ending(text, min(tokens, len(text) - 1)) for text in texts if text], count)
        with self.clock.paused():
            self.starting_state = StartingState(
                base=self.policy.checksum(),
                sequences=[row.ids for row in rows],
                scored=[len(row.scored) for row in rows],
                log_probs=self._probe(rows),
            )
            self.starting_state.write(self.folder / STARTING_STATE)

    def probe_again(self) -> list[float]:
        """Return the current model's log-probs of the sequences that the starting model was probed on."""
        start = self.starting_state
        return self._probe(probe_rows(start.sequences, start.scored)) if start else []

    def leads_of(self, samples: Sequence[LoggedSample], temperature: float) -> Leads | None:
        """Return how clearly the samples' log-probs are those of the current policy, and not of another version.

        In fp32 this returns None, since rounding is so small there that a fixed limit settles the matter.
        """
        if self.precision == "fp32":
            return None
        shortened = [
            row._replace(scored=row.scored[:COMPARED_TOKENS], place=place) for place, (row, _) in enumerate(samples)
        ]
        if not (rows := without_repeats(shortened, COMPARED_ROWS)):
            return None
        observed: list[float] = []
        for row in rows:
            whole, log_probs = samples[row.place]
            by_position = dict(zip(whole.scored, log_probs, strict=True))
            observed += [by_position[position] for position in row.scored]
        versions: list[Version] = ["start", "base"] if self.steps else ["base"]
        with self.clock.paused():
            current = self.policy.probe(rows, "current", temperature)
            rivals = {version: self.policy.probe(rows, version, temperature) for version in versions}
        return {name: lead_over_rival(observed, current, rival) for name, rival in rivals.items() if rival != current}

    def rounding_gap(self, rows: Sequence[TokenRow], temperature: float = 1.0) -> float | None:
        """Before the first update, return the gap to a teacher that is the policy itself, but rounds otherwise."""
        if self.steps:
            return None
        rows = [row._replace(scored=row.scored[:COMPARED_TOKENS]) for row in rows if row.scored][:COMPARED_ROWS]
        if not rows:
            return None
        with self.clock.paused():
            exact, rounded = (self.policy.probe(rows, version, temperature) for version in ("current", "rounded"))
        return fmean((first - second) ** 2 / 2 for first, second in zip(exact, rounded, strict=True))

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
                scored=start.scored,
                on_tree=self.policy.on_tree,
                start=start.log_probs,
                trained=self.probe_again(),
                **rendered,
            ),
            stopped_early=stopped_early,
            notes=notes | ({"reward_warning": warning} if (warning := dead_components(self.steps)) else {}),
        ).write(self.folder / EVIDENCE)

    def _probe(self, rows: list[TokenRow]) -> list[float]:
        return self.policy.probe(rows) if rows else []


def shows_samples(step: int, steps: int) -> bool:
    return step in (1, steps) or step % STEPS_BETWEEN_SAMPLES == 0


def sample_of(row: TokenRow, renderer: Renderer, reward: float | None = None) -> Sample:
    decode = renderer.tokenizer.decode
    return Sample(prompt=decode(row.prompt), completion=decode(row.ids[row.start :]), reward=reward)


def first_events(folder: Path, steps: int) -> bytes:
    return b"".join((folder / EVENTS).read_bytes().splitlines(keepends=True)[:steps]) if steps else b""


def _samples_as_text(step: Step) -> str:
    text, last_prompt = "", None
    for sample in step.samples:
        if sample.prompt != last_prompt:
            text += f"\n=== step {step.step} ===\n{sample.prompt.strip()}\n"
            last_prompt = sample.prompt
        reward = "" if sample.reward is None else f"reward {sample.reward:g}: "
        text += f"  -> {reward}{sample.completion!r}\n"
    return text
