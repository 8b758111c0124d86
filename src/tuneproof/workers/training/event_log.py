"""Writes a run's evidence as it trains, in a way that survives a resume. Each backend's recorder calls it."""

import shutil
import time
from collections.abc import Collection, Iterable, Sequence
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
    RewardGroup,
    Sample,
    Step,
    Version,
    dead_components,
    first_copies,
    prompts_digest,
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
"""A sample, with the log-probs that a sampler or a reference gave its scored tokens."""


class StartingState(Frozen):
    """The model before its first update, which stays the reference however often the run resumes."""

    format: Literal[1] = 1
    base: str
    sequences: list[list[int]]
    scored: list[int] | None = None
    log_probs: list[float]


class EventLog:
    """A trainer calls `rewind_to`, `probe_start` before any update, `end_step` for each step, and `write_evidence`."""

    def __init__(
        self, folder: Path, policy: Policy, renderer: Renderer, precision: Precision, clock: WorkClock
    ) -> None:
        self.folder, self.policy, self.renderer, self.precision, self.clock = folder, policy, renderer, precision, clock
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
        self._step_started = time.monotonic()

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

    def begin_step(self) -> None:
        """Leave the time since the last step out of this one's."""
        self._step_started = time.monotonic()
        self.clock.restart()

    def end_step(
        self,
        number: int,
        last: int,
        rows: Sequence[TokenRow],
        discarded_rows: Sequence[TokenRow] = (),
        tokens_beyond_rows: int = 0,
        samples: Sequence[Sample] = (),
        **measured: Any,
    ) -> None:
        """Log step `number` of `last`, which trained on `rows`. `measured` are the other fields of `Step`."""
        if number not in (1, last) and number % STEPS_BETWEEN_SAMPLES:
            samples = []
        elif not samples:
            samples = [self.sample_of(row) for row in rows[:SAMPLE_ROWS]]
        drawn = [*rows, *discarded_rows]
        step = Step(
            step=number,
            prompts=prompts_digest(row.prompt for row in drawn),
            all_tokens=sum(len(row.ids) for row in drawn) + tokens_beyond_rows,
            samples=list(samples),
            seconds=round(time.monotonic() - self._step_started, 3),
            work_seconds=self.clock.lap(),
            **measured,
        )
        self._step_started = time.monotonic()
        self.add(step)

    def sample_of(self, row: TokenRow, reward: float | None = None) -> Sample:
        decode = self.renderer.tokenizer.decode
        return Sample(prompt=decode(row.prompt), completion=decode(row.ids[row.start :]), reward=reward)

    def group_samples(
        self, groups: Sequence[RewardGroup], members: Sequence[Sequence[int]], rows: Sequence[TokenRow]
    ) -> list[Sample]:
        """Return the samples of the first of these `reward_groups` that has signal, or else of the first."""
        group, places = max(zip(groups, members, strict=True), key=lambda pair: pair[0].is_informative())
        return [self.sample_of(rows[place], reward) for place, reward in zip(places, group.rewards, strict=True)]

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


def reward_groups(
    members: Iterable[Sequence[int]],
    rows: Sequence[TokenRow],
    rewards: Sequence[float],
    truncated: Sequence[bool],
    true_rewards: Sequence[float] | None = None,
) -> list[RewardGroup]:
    """Return a group for each list of places in `members`. The other arguments have an entry for each sample."""
    return [
        RewardGroup(
            prompts=len({tuple(rows[place].prompt) for place in places}),
            rewards=[rewards[place] for place in places],
            true_rewards=[true_rewards[place] for place in places] if true_rewards else None,
            tokens=[len(rows[place].scored) for place in places],
            truncated=sum(truncated[place] for place in places),
            copies=first_copies([rows[place].ids[rows[place].start :] for place in places]),
        )
        for places in members
    ]


def consecutive(count: int, size: int) -> list[range]:
    """Return the places of each group's members, among `count` samples that stand one group after another."""
    return [range(count)[start : start + size] for start in range(0, count, size)]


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
