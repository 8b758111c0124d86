"""Finds out which rows of a source are one item, and which must stay on one side of a split."""

import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

from tuneproof.data.example import Example, Message, folded
from tuneproof.data.splits.lookalikes import SUBSTANTIAL, word_shares, word_weights
from tuneproof.data.splits.passages import Kind, Passages, distinct
from tuneproof.data.splits.words import Vocabulary
from tuneproof.storage import digest

QUOTES = "\"'“”‘’«»„「」"  # noqa: RUF001
STOPS = " .!?…。؟।"
LARGEST_CONVERSATION = 50
"""An opening that more prompts share than this, or more than a fifth of them, is a stock one, such as "Hello"."""
FEWEST_ECHOES = 8


def text_hash(text: str, seed: int = 0) -> int:
    return xxh3_64_intdigest(text.encode(), seed)


class Index:
    """All that is kept in memory of a source's rows. Call `add` for each and then `close`.

    Each of its sequences has an entry for each row. From the narrowest to the widest, rows are joined by `prompts`,
    `keys`, `items` and `groups`.
    """

    def __init__(
        self, vocabulary: Vocabulary, has_own_system: bool, is_strict: bool, is_unlabelled: bool = False
    ) -> None:
        """`has_own_system` says that the system message is the task's. If `is_strict`, near copies are one item."""
        self._has_own_system, self._is_strict = has_own_system, is_strict
        self.passages = Passages(vocabulary, is_unlabelled)
        self.content_keys: list[str] = []
        self.answers = array("Q")
        self.prompts = array("Q")
        """The prompt exactly as the model gets it."""
        self.keys = array("Q")
        """The prompt but for case, spacing and its last stop. The system message counts where it holds the item."""
        self.items: Sequence[int] = ()
        """The same as `keys`, but copies of a text under other ids or dates share one."""
        self.named_groups: list[str | None] = []
        """The name that the task's `group` column gives."""
        self.echoes: set[int] = set()
        """The follow-ups whose gold is the reply before, if that is the rule in this source. To copy it is enough."""
        self._systems, self._dialogues = array("Q"), array("Q")
        self._openings: dict[int, list[int]] = {}
        """For a conversation, the hash of its turns up to each earlier reply."""
        self._seen: set[int] = set()
        self._counted: list[int] = []

    def add(self, example: Example, group: str = "") -> None:
        row, turns, system = len(self.answers), example.messages, 0
        if turns[0].role == "system":
            system = 0 if self._has_own_system else text_hash(self._plain(turns[0].content))
        *openings, dialogue = self._hashes(example)
        self.content_keys.append(example.content_key)
        self.answers.append(text_hash(example.answer))
        self.prompts.append(text_hash("\0".join([turn.content for turn in turns]), dialogue))
        self.named_groups.append(digest(self._plain(group)) if group else None)
        self._systems.append(system)
        self._dialogues.append(dialogue)
        if openings:
            self._openings[row] = openings
            reply = next(turn.content for turn in reversed(turns) if turn.role == "assistant")
            if example.answer and self._plain(reply) == self._plain(example.answer):
                self.echoes.add(row)
        is_new = system ^ dialogue not in self._seen
        if is_new:
            self._seen.add(system ^ dialogue)
            self._counted += [system, *openings, dialogue]
        self.passages.add(row, example, turns[1:] if turns[0].role == "system" and not system else turns, is_new)

    def close(self) -> None:
        self.passages.close()
        rows = range(len(self.answers))
        self._stock = min(LARGEST_CONVERSATION, len(self._seen) // 5)
        self._counts = Counter(self._counted)
        """How many different prompts have each system message and each opening."""
        del self._seen, self._counted
        is_the_rule = len(self.echoes) >= max(FEWEST_ECHOES, 0.9 * len(self._openings))
        if not (self._is_strict and is_the_rule and len({self.answers[row] for row in self.echoes}) > 1):
            self.echoes.clear()
        self.keys = array("Q", (self._subject(row) ^ self._dialogues[row] for row in rows))
        copies = self._numbered_copies() if self._is_strict else {}
        self.items = array("Q", (copies.get(key, key) for key in self.keys))

    @cached_property
    def groups(self) -> list[str]:
        """The name of the rows that stay on one side of a split, by which they are drawn."""
        rows = range(len(self.answers))
        families = [self._conversation(row) or self.items[row] for row in rows]
        # A family is drawn by the content key of one of its rows, which is chosen by an unrelated hash.
        names = {families[row]: self.content_keys[row] for row in sorted(rows, key=self.prompts.__getitem__)}
        return [
            self.named_groups[row] or (digest(family) if self._subject(row) else names[family])
            for row, family in enumerate(families)
        ]

    def anchor(self, row: int) -> str:
        """Return the name by which a fraction draws the row: its `group`, or the first part of its prompt that ties.

        Unlike `groups`, it is not taken from one of the related rows, so it stays when those come and go. For the same
        reason, a stock opening is not measured against the size of the source, and numbered copies each have their
        own name: only their answers tell them from the rows of a template, such as sums.
        """
        if group := self.named_groups[row]:
            return group
        subject, parts = self._subject(row), [*filter(None, self._openings.get(row, ())), self._dialogues[row]]
        if subject:
            return str(subject if self._counts[subject] <= LARGEST_CONVERSATION else subject ^ parts[0])
        return str(next((part for part in parts if self._counts[part] <= LARGEST_CONVERSATION), parts[-1]))

    def has_items_in_system_messages(self, rows: Sequence[int]) -> bool:
        return 2 * sum(bool(self._subject(row)) for row in rows) > len(rows)

    def spellings(self, row: int) -> tuple[int, int]:
        """Return the keys that the row's prompt may have in another source: without its system message, and with it."""
        return self._dialogues[row], self._systems[row] ^ self._dialogues[row]

    def earlier_keys(self, row: int) -> list[int]:
        """Return the keys of the prompts that the row's conversation answers on its way, but for stock openings."""
        if row not in self._openings:
            return []
        subject, openings = self._subject(row), self._openings[row]
        return [subject ^ opening for opening in openings if subject or self._counts[opening] <= self._stock]

    def _subject(self, row: int) -> int:
        """Return the system message's hash if it holds the item, as when it is rarer than the question, or else 0."""
        if not (system := self._systems[row]):
            return 0
        question = self._openings[row][0] if row in self._openings else self._dialogues[row]
        return system if self._counts[system] < self._counts[question] else 0

    def _conversation(self, row: int) -> int | None:
        """Return the hash of the earliest part of the row that ties it to others without being a stock opening."""
        subject = self._subject(row)
        if subject and self._counts[subject] <= self._stock:
            return subject
        if row in self._openings or self._counts[self._dialogues[row]] > 1:
            return next(iter(self.earlier_keys(row)), self.keys[row])
        return None

    def _numbered_copies(self) -> dict[int, int]:
        """Map the keys of prompts to one of theirs, if they differ only in numbers that do not decide the answer."""
        passages = np.flatnonzero(self.passages.kinds == Kind.PROMPT)
        wordings = self.passages.wordings
        ordered = np.sort(wordings)
        families: dict[int, dict[int, int]] = defaultdict(dict)
        for row in np.flatnonzero(np.isin(wordings, ordered[1:][ordered[1:] == ordered[:-1]])).tolist():
            families[wordings[row]][self.keys[row]] = row
        weights = word_weights(word_shares([self.passages]))
        copies: dict[int, int] = {}
        for rows in (list(family.values()) for family in families.values() if len(family) > 1):
            ((answer, count),) = Counter(self.answers[row] for row in rows).most_common(1)
            if 3 * count <= 2 * len(rows):
                continue
            words = distinct(self.passages.words(passages[rows[0]]))
            # With their pairs, words weigh half as much again.
            if 1.5 * weights[words[~self.passages.vocabulary.are_numbers(words)]].sum() >= SUBSTANTIAL:
                keys = [self.keys[row] for row in rows if self.answers[row] == answer]
                copies |= dict.fromkeys(keys, min(keys))
        return copies

    def _hashes(self, example: Example) -> Iterator[int]:
        """Yield a hash of the turns up to each earlier reply, and last of them all, but for the system message."""
        so_far = text_hash(digest(example.tools)) if example.tools else 0
        for turn in example.messages:
            if turn.role == "assistant":
                yield so_far
            if turn.role != "system":
                so_far = text_hash(self._plain(turn.content) + _attachments(turn), so_far)
        yield so_far

    def _plain(self, text: str) -> str:
        text = folded(text)
        bare = text.lstrip(QUOTES).rstrip(QUOTES + STOPS)
        # Marks that follow no word may be the item itself, as in Morse code.
        return bare if self._is_strict and bare and unicodedata.category(bare[-1])[0] in "LMN" else text


def index_of(examples: Iterable[Example]) -> Index:
    """Index examples as planning does by default."""
    index = Index(Vocabulary(), has_own_system=False, is_strict=True)
    for example in examples:
        index.add(example)
    index.close()
    return index


def _attachments(turn: Message) -> str:
    return digest([turn.images, [call.plain() for call in turn.tool_calls]]) if turn.images or turn.tool_calls else ""
