"""Aligns two tokenizations of one text for teacher.py, by cutting it wherever both start a token."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from tuneproof.workers.models.rows import common_length

UNDECODED = re.compile("[\udc80-\udcff]")


class TokenGroup(NamedTuple):
    """Tokens of the student and of the teacher that cover the same bytes."""

    student: range
    teacher: range


def readable(pieces: Sequence[bytes]) -> str:
    """Return the text for the teacher. A byte that is no part of a character becomes "?", so offsets hold."""
    return UNDECODED.sub("?", b"".join(pieces).decode(errors="surrogateescape"))


def align(student: Sequence[bytes], teacher: Sequence[bytes]) -> list[TokenGroup]:
    """Return the groups on whose bytes both sides agree. A token with no bytes goes with the next one.

    So a group with a broken character is left out, and so is all that follows a change that the teacher's tokenizer
    made to the text.
    """
    student_bytes, teacher_bytes = b"".join(student), b"".join(teacher)
    agreed = common_length(readable(student).encode(), teacher_bytes)
    student_ends, teacher_ends = _tokens_up_to(student), _tokens_up_to(teacher)
    groups, start = [], 0
    for cut in sorted(offset for offset in student_ends.keys() & teacher_ends.keys() if 0 < offset <= agreed):
        if student_bytes[start:cut] == teacher_bytes[start:cut]:
            groups.append(TokenGroup(*(range(ends[start], ends[cut]) for ends in (student_ends, teacher_ends))))
        start = cut
    return groups


def align_around(student: Sequence[bytes], teacher: Sequence[bytes], shared: Sequence[str]) -> list[TokenGroup]:
    """Return the groups of two texts that hold the `shared` parts in this order, each in its own family's markup.

    The markup between two parts is one group. Where the teacher has none, the student's goes with the next group.
    """
    student_bytes, teacher_bytes = readable(student).encode(), b"".join(teacher)
    student_ends, teacher_ends = _tokens_up_to(student), _tokens_up_to(teacher)
    student_end, teacher_end = len(student_bytes), len(teacher_bytes)
    offsets = [(student_end, teacher_end)]
    for part in map(str.encode, reversed(shared)):
        ours, theirs = student_bytes.rfind(part, 0, student_end), teacher_bytes.rfind(part, 0, teacher_end)
        if part and min(ours, theirs) >= 0:
            offsets += [(ours + place, theirs + place) for place in range(len(part) + 1)]
            student_end, teacher_end = ours, theirs
    groups, student_start, teacher_start = [], 0, 0
    for ours, theirs in sorted(offsets):
        if ours in student_ends and teacher_ends.get(theirs, 0) > teacher_start:
            group = TokenGroup(range(student_start, student_ends[ours]), range(teacher_start, teacher_ends[theirs]))
            pieces = student[student_start : group.student.stop]
            if pieces and readable(pieces).encode() == b"".join(pieces):
                groups.append(group)
            student_start, teacher_start = group.student.stop, group.teacher.stop
    return groups


def _tokens_up_to(pieces: Sequence[bytes]) -> dict[int, int]:
    """Return, for each offset at which a token ends, the fewest tokens that reach it."""
    offsets = list(accumulate(map(len, pieces), initial=0))
    return {offset: count for count, offset in reversed(list(enumerate(offsets)))}
