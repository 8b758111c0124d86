"""Aligns two tokenizations of one text: it is cut wherever both start a token. Needs no model."""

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
    """The text that the teacher is given. A byte that is no part of a character becomes "?", so offsets hold."""
    return UNDECODED.sub("?", b"".join(pieces).decode(errors="surrogateescape"))


def align(student: Sequence[bytes], teacher: Sequence[bytes]) -> list[TokenGroup]:
    """The groups on whose bytes both sides agree. A token with no bytes goes with the next one.

    So a group with a broken character is left out, and so is all that follows a change that the teacher's tokenizer
    made to the text.
    """
    own, theirs = b"".join(student), b"".join(teacher)
    agreed = common_length(readable(student).encode(), theirs)
    ends = [_tokens_up_to(pieces) for pieces in (student, teacher)]
    groups, start = [], 0
    for cut in sorted(offset for offset in ends[0].keys() & ends[1].keys() if 0 < offset <= agreed):
        if own[start:cut] == theirs[start:cut]:
            groups.append(TokenGroup(*(range(side[start], side[cut]) for side in ends)))
        start = cut
    return groups


def _tokens_up_to(pieces: Sequence[bytes]) -> dict[int, int]:
    """By each offset at which a token ends, the fewest tokens that reach it."""
    offsets = list(accumulate(map(len, pieces), initial=0))
    return {offset: count for count, offset in reversed(list(enumerate(offsets)))}
