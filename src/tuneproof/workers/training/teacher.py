"""Lets OPD's teacher read an episode in its own tokens, and lays its log-probs on the student's, on any backend."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from transformers import AutoConfig

from tuneproof.data.example import Message
from tuneproof.proof.evidence import Alignment
from tuneproof.runtime.models import token_map
from tuneproof.stages.stage import TrainStage
from tuneproof.tasks.prompting import Prompter
from tuneproof.tasks.replies import OPEN, read_turn, split_reasoning
from tuneproof.workers.models.chat_template import Tools
from tuneproof.workers.models.loading import context_length
from tuneproof.workers.models.rendering import Renderer
from tuneproof.workers.models.rows import RowScorer, TokenRow
from tuneproof.workers.models.token_bytes import TokenBytes, without_start
from tuneproof.workers.rollouts.collector import Rollout, Turn
from tuneproof.workers.rollouts.prompted import prompter_for
from tuneproof.workers.rollouts.prompts import PromptBuilder
from tuneproof.workers.sampling.client import Client
from tuneproof.workers.sampling.served import ServedScorer, served_context
from tuneproof.workers.training.alignment import TokenGroup, align, align_around, readable
from tuneproof.workers.training.plan import TrainingPlan


class Taught(NamedTuple):
    log_probs: list[dict[int, float]]
    """For each rollout, this maps the position of each token with loss to the log-prob that stands for the teacher's.

    That is the student's log-prob less (S - T) / n, where S and T are the two sides' totals for the token's group,
    and n is its number of student tokens. So a group's values add up to the teacher's total for it.
    """
    health: Alignment


class Reading(NamedTuple):
    """One episode, as the teacher sees it."""

    row: TokenRow
    groups: list[tuple[Turn, TokenGroup]]
    """A group's `teacher` counts among the row's scored tokens."""


class AlignedTeacher:
    """`student` is the student's renderer. The other arguments are the teacher's."""

    def __init__(
        self,
        student: Renderer,
        prompt_builder: PromptBuilder,
        prompter: Prompter,
        score: RowScorer,
        has_same_tokens: bool,
        context: float,
    ) -> None:
        self._student, self._teacher = student, prompt_builder.renderer
        self._student_bytes, self._teacher_bytes = TokenBytes(student.tokenizer), TokenBytes(self._teacher.tokenizer)
        self._prompt_builder, self._prompter, self._score = prompt_builder, prompter, score
        self._has_same_tokens, self._context = has_same_tokens, context

    def teach(self, rollouts: Sequence[Rollout]) -> Taught:
        readings = list(map(self._read, rollouts))
        rows = [reading.row for reading in readings if reading.groups]
        scores = iter(self._score(rows) if rows else ())
        counts, difference = Counter[str](), 0.0
        by_rollout: list[dict[int, float]] = [{} for _ in rollouts]
        for rollout, reading, taught in zip(rollouts, readings, by_rollout, strict=True):
            by_teacher = next(scores) if reading.groups else []
            for turn, group in reading.groups:
                by_student = turn.completion.log_probs
                if not (free := [index for index in group.student if turn.completion.is_free[index]]):
                    counts["forced_groups"] += 1
                    continue
                student_total = sum(by_student[index] for index in group.student)
                gap = student_total - sum(by_teacher[index] for index in group.teacher)
                taught |= {turn.start + index: by_student[index] - gap / len(group.student) for index in free}
                difference += gap
            counts.update(self._tally(rollout, reading))
        return Taught(by_rollout, Alignment(**counts, difference=difference))

    def _tally(self, rollout: Rollout, reading: Reading) -> dict[str, int]:
        """Count what aligned, apart from stop tokens: they always align, so they would flatter the figures."""
        spanned = sum(len(self._text_ids(turn)) for turn in rollout.turns)
        sizes = [len(span) for turn, (span, _) in reading.groups if span.start < len(self._text_ids(turn))]
        counts = {"truncated": int(rollout.is_truncated), "teacher_tokens": len(reading.row.ids)}
        if not reading.groups or (spanned and not sizes):
            return counts | {"empty_sequences": 1}
        return counts | {"sequences": 1, "tokens": spanned, "grouped_tokens": sum(sizes), "groups": len(sizes)}

    def _read(self, rollout: Rollout) -> Reading:
        example = rollout.episode.example
        row = self._prompt_builder.prompt(example, self._prompter.messages(example))
        groups: list[tuple[Turn, TokenGroup]] = []
        tools = self._prompt_builder.tools(example)
        for earlier, turn in zip([None, *rollout.turns], rollout.turns, strict=False):
            if earlier:
                stop = [] if row.ids[-1] in self._teacher.stop_ids else [self._teacher.stop_after(earlier.calls)]
                row = row.plus(stop + self._teacher.bridge(earlier.answers, earlier.calls))
            opening, ids, turn_groups = self._translate(turn, tools)
            row = row.plus(opening)
            if len(row.ids) + len(ids) > self._context:
                break
            before = len(row.scored)
            for student, teacher in turn_groups:
                groups.append((turn, TokenGroup(student, range(before + teacher.start, before + teacher.stop))))
            row = row.plus(ids, [True] * len(ids))
        return Reading(row, groups)

    def _missing_tag(self, turn: Turn) -> list[int]:
        """Return the tag that is needed where only one of the two templates opens a thought. It carries no loss."""
        teacher = self._teacher
        if teacher.format.opened and OPEN not in self._student.text(turn.completion.ids):
            return teacher.continuation(teacher.format.plain)
        is_opened = self._student.format.opened and not teacher.format.opened
        return teacher.continuation(teacher.format.opening) if is_opened else []

    def _translate(self, turn: Turn, tools: Tools) -> tuple[list[int], list[int], list[TokenGroup]]:
        """Return tokens that only the teacher needs, the turn in its tokens, and how these align with the student's."""
        sampled, opening, stop = self._text_ids(turn), self._missing_tag(turn), self._teacher.stop_ids[0]
        if self._has_same_tokens:  # They stay as they were sampled, which need not be how the tokenizer cuts the text.
            ids = list(sampled)
            groups = [TokenGroup(range(index, index + 1), range(index, index + 1)) for index in range(len(ids))]
            if stop == self._student.stop_ids[0]:
                stop = turn.completion.ids[-1]
        else:
            pieces = [self._student_bytes.of(token) for token in sampled]
            # A tokenizer's or a template's own space before a reply is no part of what the student said.
            said = self._student.tokenizer.decode(sampled).removeprefix(self._student.lead).encode()
            pieces = without_start(pieces, max(0, _spaces(b"".join(pieces)) - _spaces(said)))
            text = readable(pieces)
            if message := self._to_rewrite(text, tools):
                ids, teacher_pieces = self._in_teachers_tokens(self._teacher.reply_text(message))
                opening, stop = [], self._teacher.stop_after(message.tool_calls)
                groups = align_around(pieces, teacher_pieces, _said_in(message))
            else:
                ids, teacher_pieces = self._in_teachers_tokens(text)
                groups = align(pieces, teacher_pieces)
        if len(sampled) < len(turn.completion.ids):  # Without a group for its stop token, a student never learns it.
            groups.append(TokenGroup(range(len(sampled), len(sampled) + 1), range(len(ids), len(ids) + 1)))
            ids.append(stop)
        return opening, ids, groups

    def _to_rewrite(self, text: str, tools: Tools) -> Message | None:
        """Return the student's turn as a message, if the teacher's family would mark its parts otherwise."""
        common = self._student.common_form(text, tools or None)
        message = read_turn(common) if tools else Message(role="assistant", content=common)
        is_well_formed = all(part in text for part in split_reasoning(message.content))
        is_well_formed &= all(call.name for call in message.tool_calls)
        ours, theirs = self._student.format, self._teacher.format
        would_open_twice = theirs.opened and text.lstrip().startswith(OPEN)
        differs = message.tool_calls or would_open_twice or not (ours.has_common_tags and theirs.has_common_tags)
        return message if is_well_formed and differs else None

    def _in_teachers_tokens(self, text: str) -> tuple[list[int], list[bytes]]:
        """Return the text's tokens, and their bytes without a space that the tokenizer or the template added."""
        ids = self._teacher.continuation(text) if text else []
        pieces = [self._teacher_bytes.of(token) for token in ids]
        return ids, without_start(pieces, max(0, _spaces(b"".join(pieces)) - _spaces(text.encode())))

    def _text_ids(self, turn: Turn) -> list[int]:
        ids = turn.completion.ids
        return ids[:-1] if ids[-1] in self._student.stop_ids else ids


def _said_in(message: Message) -> list[str]:
    """Return the parts of a turn that every family writes alike, in order."""
    parts = list(split_reasoning(message.content))
    for call in message.tool_calls:
        parts += [call.name, *(str(part) for argument in call.arguments.items() for part in argument)]
    return parts


def _spaces(text: bytes) -> int:
    return len(text) - len(text.lstrip())


def has_same_tokens(stage: TrainStage) -> bool:
    student, teacher = stage.files["model"], stage.files["teacher"]
    return student == teacher or token_map(student) == token_map(teacher)


def reads_for_itself(stage: TrainStage) -> bool:
    """Return whether the teacher must be an `AlignedTeacher`. Otherwise it is given the student's ids as they are."""
    return bool(stage.server or stage.prompt) or stage.recipe.runtime.vision or not has_same_tokens(stage)


def may_be_the_student_rounded(stage: TrainStage) -> bool:
    """Return whether rounding could be all that sets the teacher apart. A server's precision is not known."""
    recipe = stage.recipe
    assert recipe.teacher
    has_another_adapter = recipe.teacher.model == recipe.model and recipe.teacher.train != recipe.parent
    return bool(stage.server) or (recipe.runtime.precision != "fp32" and not has_another_adapter)


def open_teacher(training: TrainingPlan, local: Callable[[Renderer], RowScorer]) -> AlignedTeacher:
    """Return the run's teacher. `local` makes the scorer of a teacher that is no server."""
    stage, folder = training.stage, training.stage.files["teacher"]
    renderer = Renderer.load(folder, stage.recipe.runtime.vision)
    prompting, teacher = stage.recipe.prompting, stage.recipe.teacher
    assert teacher
    prompt_builder = PromptBuilder(
        renderer,
        prompting if teacher.thinking is None else prompting.replace(thinking=teacher.thinking),
        training.prompt_builder.environment,
        stage.inputs["data"],
        is_the_students=False,
    )
    if stage.server:
        score: RowScorer = ServedScorer(Client(stage.server), renderer)
        context = served_context(stage.server, folder) - 1  # It generates one token.
    else:
        score, context = local(renderer), context_length(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    is_same = has_same_tokens(stage)
    where = ("served" if stage.server else "local") + (", with its own prompt" if teacher.prompt else "")
    training.notes["teacher"] = where if is_same else f"{where}, by aligned groups"
    return AlignedTeacher(
        training.prompt_builder.renderer, prompt_builder, prompter_for(stage), score, is_same, context
    )
