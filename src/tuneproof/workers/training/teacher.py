"""A teacher that reads an episode in its own tokens, and whose log-probs are then laid on the student's."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from transformers import AutoConfig

from tuneproof.data.example import Message
from tuneproof.proof.evidence import Alignment
from tuneproof.runtime.models import token_map
from tuneproof.stages.job import Job
from tuneproof.tasks.replies import CLOSE, OPEN
from tuneproof.workers.models.loading import context_length
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import RowScorer, TokenRow
from tuneproof.workers.models.token_bytes import TokenBytes, without_start
from tuneproof.workers.rollouts.collector import Rollout, Turn
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.client import Client
from tuneproof.workers.sampling.served import ServedScorer, served_context
from tuneproof.workers.training.alignment import TokenGroup, align, readable
from tuneproof.workers.training.plan import TrainingPlan


class Taught(NamedTuple):
    targets: list[dict[int, float]]
    """For each rollout, by the position of each token that carries loss, the log-prob that stands for the teacher's.

    It is the student's own less (S - T) / n, so a group's targets add up to the teacher's total for it.
    """
    health: Alignment


class Reading(NamedTuple):
    """One episode, as the teacher sees it."""

    row: TokenRow
    groups: list[tuple[Turn, TokenGroup]]
    """A group's `teacher` counts among the row's scored tokens."""


class AlignedTeacher:
    def __init__(
        self, student: Renderer, prompt_builder: PromptBuilder, score: RowScorer, has_same_tokens: bool, context: float
    ) -> None:
        self._student, self._script, self._score = student, prompt_builder, score
        self._has_same_tokens, self._context = has_same_tokens, context
        self._own, self._theirs = TokenBytes(student.tokenizer), TokenBytes(prompt_builder.renderer.tokenizer)

    def teach(self, rollouts: Sequence[Rollout]) -> Taught:
        readings = list(map(self._read, rollouts))
        rows = [reading.row for reading in readings if reading.groups]
        scores, counts, targets, difference = iter(self._score(rows) if rows else ()), Counter[str](), [], 0.0
        for rollout, reading in zip(rollouts, readings, strict=True):
            theirs, own = next(scores) if reading.groups else [], dict[int, float]()
            for turn, group in reading.groups:
                sampled = turn.completion
                if not (free := [index for index in group.student if sampled.is_free[index]]):
                    counts["forced_groups"] += 1
                    continue
                gap = sum(sampled.log_probs[index] for index in group.student) - sum(theirs[at] for at in group.teacher)
                own |= {turn.start + index: sampled.log_probs[index] - gap / len(group.student) for index in free}
                difference += gap
            targets.append(own)
            counts.update(self._tally(rollout, reading))
        return Taught(targets, Alignment(**counts, difference=difference))

    def _tally(self, rollout: Rollout, reading: Reading) -> dict[str, int]:
        """Stop tokens always align, so they would flatter the figures."""
        spanned = sum(len(self._text_ids(turn)) for turn in rollout.turns)
        sizes = [len(one.student) for turn, one in reading.groups if one.student.start < len(self._text_ids(turn))]
        counts = {"truncated": int(rollout.episode.ending == "truncated"), "teacher_tokens": len(reading.row.ids)}
        if not reading.groups or (spanned and not sizes):
            return counts | {"empty_sequences": 1}
        return counts | {"sequences": 1, "tokens": spanned, "grouped_tokens": sum(sizes), "groups": len(sizes)}

    def _read(self, rollout: Rollout) -> Reading:
        renderer, row, groups = self._script.renderer, self._script.prompt(rollout.episode.example), []
        answers: Sequence[Message] = ()
        for turn in rollout.turns:
            if answers:
                stop = [renderer.stop_ids[0]] * (row.ids[-1] not in renderer.stop_ids)
                row = row.plus(stop + renderer.bridge(answers))
            row, (ids, found) = row.plus(self._missing_tag(turn)), self._translate(turn)
            if len(row.ids) + len(ids) > self._context:
                break
            before = len(row.scored)
            groups += [
                (turn, TokenGroup(own, range(before + other.start, before + other.stop))) for own, other in found
            ]
            row, answers = row.plus(ids, [True] * len(ids)), turn.answers
        return Reading(row, groups)

    def _missing_tag(self, turn: Turn) -> list[int]:
        """Where only one of the two templates opens a thought. It carries no loss."""
        renderer, said = self._script.renderer, self._student.text(turn.completion.ids)
        if renderer.opens_thought and OPEN not in said:
            return renderer.continuation(f"{CLOSE}\n\n")
        return renderer.continuation(f"{OPEN}\n") if self._student.opens_thought and not renderer.opens_thought else []

    def _translate(self, turn: Turn) -> tuple[list[int], list[TokenGroup]]:
        own, renderer = self._text_ids(turn), self._script.renderer
        if self._has_same_tokens:  # As they were sampled, which need not be how the tokenizer would cut the text.
            ids, groups = list(own), [TokenGroup(range(at, at + 1), range(at, at + 1)) for at in range(len(own))]
        else:
            pieces = [self._own.of(token) for token in own]
            # A tokenizer's or a template's own space before a reply is no part of what the student said.
            said = self._student.tokenizer.decode(own).removeprefix(self._student.lead).encode()
            pieces = without_start(pieces, max(0, _spaces(b"".join(pieces)) - _spaces(said)))
            ids = renderer.continuation(text := readable(pieces)) if any(pieces) else []
            theirs = [self._theirs.of(token) for token in ids]
            added = _spaces(b"".join(theirs)) - _spaces(text.encode()) if ids else 0
            groups = align(pieces, without_start(theirs, max(0, added)))
        if len(own) < len(turn.completion.ids):  # Without a group of its own, the student would never learn to stop.
            stops_alike = self._has_same_tokens and renderer.stop_ids[0] == self._student.stop_ids[0]
            stop = turn.completion.ids[-1] if stops_alike else renderer.stop_ids[0]
            groups.append(TokenGroup(range(len(own), len(own) + 1), range(len(ids), len(ids) + 1)))
            ids.append(stop)
        return ids, groups

    def _text_ids(self, turn: Turn) -> list[int]:
        ids = turn.completion.ids
        return ids[:-1] if ids[-1] in self._student.stop_ids else ids


def _spaces(text: bytes) -> int:
    return len(text) - len(text.lstrip())


def has_same_tokens(job: Job[Any]) -> bool:
    student, teacher = job.files["model"], job.files["teacher"]
    return student == teacher or token_map(student) == token_map(teacher)


def reads_for_itself(job: Job[Any]) -> bool:
    """Otherwise the teacher is given the student's ids as they are."""
    return bool(job.server) or job.recipe.runtime.vision or not has_same_tokens(job)


def open_teacher(course: TrainingPlan, local: Callable[[Renderer], RowScorer]) -> AlignedTeacher:
    """`local` makes the scorer of a teacher that is no server."""
    job, folder = course.job, course.job.files["teacher"]
    renderer = Renderer.load(folder, job.recipe.runtime.vision)
    prompt_builder = PromptBuilder(
        renderer, job.recipe.prompting, course.prompt_builder.environment, job.inputs["data"], is_the_students=False
    )
    if job.server:
        score: RowScorer = ServedScorer(Client(job.server), renderer)
        context = served_context(job.server, folder) - 1  # It generates one token.
    else:
        score, context = local(renderer), context_length(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    is_same = has_same_tokens(job)
    course.notes["teacher"] = ("served" if job.server else "local") + ", by aligned groups" * (not is_same)
    return AlignedTeacher(course.prompt_builder.renderer, prompt_builder, score, is_same, context)
