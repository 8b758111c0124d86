"""Lets OPD's teacher read an episode in its own tokens, and lays its log-probs on the student's, on any backend."""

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
    """For each rollout, this maps the position of each token with loss to the log-prob that stands for the teacher's.

    That is the student's log-prob less (S - T) / n, where S and T are the two sides' totals for the token's group,
    and n is its number of student tokens. So a group's targets add up to the teacher's total for it.
    """
    health: Alignment


class Reading(NamedTuple):
    """This is one episode, as the teacher sees it."""

    row: TokenRow
    groups: list[tuple[Turn, TokenGroup]]
    """A group's `teacher` counts among the row's scored tokens."""


class AlignedTeacher:
    """`student` is the student's renderer. The other arguments are the teacher's."""

    def __init__(
        self, student: Renderer, prompt_builder: PromptBuilder, score: RowScorer, has_same_tokens: bool, context: float
    ) -> None:
        self._student, self._teacher = student, prompt_builder.renderer
        self._student_bytes, self._teacher_bytes = TokenBytes(student.tokenizer), TokenBytes(self._teacher.tokenizer)
        self._prompt_builder, self._score = prompt_builder, score
        self._has_same_tokens, self._context = has_same_tokens, context

    def teach(self, rollouts: Sequence[Rollout]) -> Taught:
        readings = list(map(self._read, rollouts))
        rows = [reading.row for reading in readings if reading.groups]
        scores = iter(self._score(rows) if rows else ())
        counts, difference = Counter[str](), 0.0
        all_targets: list[dict[int, float]] = [{} for _ in rollouts]
        for rollout, reading, targets in zip(rollouts, readings, all_targets, strict=True):
            by_teacher = next(scores) if reading.groups else []
            for turn, group in reading.groups:
                by_student = turn.completion.log_probs
                if not (free := [index for index in group.student if turn.completion.is_free[index]]):
                    counts["forced_groups"] += 1
                    continue
                student_total = sum(by_student[index] for index in group.student)
                gap = student_total - sum(by_teacher[index] for index in group.teacher)
                targets |= {turn.start + index: by_student[index] - gap / len(group.student) for index in free}
                difference += gap
            counts.update(self._tally(rollout, reading))
        return Taught(all_targets, Alignment(**counts, difference=difference))

    def _tally(self, rollout: Rollout, reading: Reading) -> dict[str, int]:
        """Count what aligned, apart from stop tokens: they always align, so they would flatter the figures."""
        spanned = sum(len(self._text_ids(turn)) for turn in rollout.turns)
        sizes = [len(span) for turn, (span, _) in reading.groups if span.start < len(self._text_ids(turn))]
        counts = {"truncated": int(rollout.episode.ending == "truncated"), "teacher_tokens": len(reading.row.ids)}
        if not reading.groups or (spanned and not sizes):
            return counts | {"empty_sequences": 1}
        return counts | {"sequences": 1, "tokens": spanned, "grouped_tokens": sum(sizes), "groups": len(sizes)}

    def _read(self, rollout: Rollout) -> Reading:
        row = self._prompt_builder.prompt(rollout.episode.example)
        groups: list[tuple[Turn, TokenGroup]] = []
        answers: Sequence[Message] = ()
        for turn in rollout.turns:
            if answers:
                stop = [] if row.ids[-1] in self._teacher.stop_ids else [self._teacher.stop_ids[0]]
                row = row.plus(stop + self._teacher.bridge(answers))
            row = row.plus(self._missing_tag(turn))
            ids, turn_groups = self._translate(turn)
            if len(row.ids) + len(ids) > self._context:
                break
            before = len(row.scored)
            for student, teacher in turn_groups:
                groups.append((turn, TokenGroup(student, range(before + teacher.start, before + teacher.stop))))
            row = row.plus(ids, [True] * len(ids))
            answers = turn.answers
        return Reading(row, groups)

    def _missing_tag(self, turn: Turn) -> list[int]:
        """Return the tag that is needed where only one of the two templates opens a thought. It carries no loss."""
        teacher = self._teacher
        if teacher.opens_thought and OPEN not in self._student.text(turn.completion.ids):
            return teacher.continuation(f"{CLOSE}\n\n")
        return teacher.continuation(f"{OPEN}\n") if self._student.opens_thought and not teacher.opens_thought else []

    def _translate(self, turn: Turn) -> tuple[list[int], list[TokenGroup]]:
        """Return the turn in the teacher's tokens, and the groups in which they align with the student's."""
        sampled = self._text_ids(turn)
        if self._has_same_tokens:  # They stay as they were sampled, which need not be how the tokenizer cuts the text.
            ids = list(sampled)
            groups = [TokenGroup(range(index, index + 1), range(index, index + 1)) for index in range(len(ids))]
        else:
            pieces = [self._student_bytes.of(token) for token in sampled]
            # A tokenizer's or a template's own space before a reply is no part of what the student said.
            said = self._student.tokenizer.decode(sampled).removeprefix(self._student.lead).encode()
            pieces = without_start(pieces, max(0, _spaces(b"".join(pieces)) - _spaces(said)))
            text = readable(pieces)
            ids = self._teacher.continuation(text) if text else []
            teacher_pieces = [self._teacher_bytes.of(token) for token in ids]
            added = _spaces(b"".join(teacher_pieces)) - _spaces(text.encode())
            groups = align(pieces, without_start(teacher_pieces, max(0, added)))
        if len(sampled) < len(turn.completion.ids):  # Without a group for its stop token, a student never learns it.
            stop = self._teacher.stop_ids[0]
            if self._has_same_tokens and stop == self._student.stop_ids[0]:
                stop = turn.completion.ids[-1]
            groups.append(TokenGroup(range(len(sampled), len(sampled) + 1), range(len(ids), len(ids) + 1)))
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
    """Return whether the teacher must be an `AlignedTeacher`. Otherwise it is given the student's ids as they are."""
    return bool(job.server) or job.recipe.runtime.vision or not has_same_tokens(job)


def open_teacher(training: TrainingPlan, local: Callable[[Renderer], RowScorer]) -> AlignedTeacher:
    """Return the run's teacher. `local` makes the scorer of a teacher that is no server."""
    job, folder = training.job, training.job.files["teacher"]
    renderer = Renderer.load(folder, job.recipe.runtime.vision)
    prompt_builder = PromptBuilder(
        renderer, job.recipe.prompting, training.prompt_builder.environment, job.inputs["data"], is_the_students=False
    )
    if job.server:
        score: RowScorer = ServedScorer(Client(job.server), renderer)
        context = served_context(job.server, folder) - 1  # It generates one token.
    else:
        score, context = local(renderer), context_length(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    is_same = has_same_tokens(job)
    where = "served" if job.server else "local"
    training.notes["teacher"] = where if is_same else f"{where}, by aligned groups"
    return AlignedTeacher(training.prompt_builder.renderer, prompt_builder, score, is_same, context)
